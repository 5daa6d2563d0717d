"""The built-in data sets. All are model-written, for this project."""
