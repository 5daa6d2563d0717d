"""Generators of the parts of a random experiment.

Each subclasses the previous one: base, prompts, vectors, edits, measures. The order of their calls
to the random number generators determines the experiment that a seed gives.
"""
