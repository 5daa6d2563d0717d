"""Validation of a parsed request against a `ModelInfo`. It needs no tokenizer or weights."""
