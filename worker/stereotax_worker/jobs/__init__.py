"""Each kind of job as three steps: prepare, run and finish."""
