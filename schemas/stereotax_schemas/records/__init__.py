"""The records that both backends return: jobs, models, artifacts, lenses and users."""
