"""Studies of operators and operands: a relation as a direction in the residual stream."""
