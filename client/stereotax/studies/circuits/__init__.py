"""Studies that lesion, knock out, patch and steer parts of a model."""
