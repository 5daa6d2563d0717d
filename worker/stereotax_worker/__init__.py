"""The engine, and the worker around it."""
