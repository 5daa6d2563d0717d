"""The specs that a user submits, as pydantic models."""
