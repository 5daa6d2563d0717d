"""Specs, job states, errors and limits: the contract that every other package shares."""
