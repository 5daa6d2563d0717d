"""Runs a batch of edited sequences, computing each distinct state once."""
