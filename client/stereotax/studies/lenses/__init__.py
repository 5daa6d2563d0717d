"""Studies that read and write through the Jacobian lens."""
