"""An experiment as a job: prepare, run chunks, finish."""
