"""The HTTP routes. Those of `health` and `static_files` are outside `/v1`."""
