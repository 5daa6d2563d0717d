"""The `stereotax` command."""
