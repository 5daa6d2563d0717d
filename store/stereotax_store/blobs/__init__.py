"""Specs, work files, results and artifacts, in a directory or at an fsspec URL."""
