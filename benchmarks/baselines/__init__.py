"""The implementations that Stereotax is timed against."""
