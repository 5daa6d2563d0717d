"""Sentence encoders and bottleneck autoencoders, and the steps of their jobs."""
