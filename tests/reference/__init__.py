"""A plain implementation of the experiment spec, against which the engine is tested.

It puts torch hooks on the model's own eager forward pass and runs one cell at a time, with no
key-value cache. It reads plain dicts, assumes that they are valid, and imports nothing from
Stereotax but the built-in passages. It makes no random draws: tests pass those as values.
"""
