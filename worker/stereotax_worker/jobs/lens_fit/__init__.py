"""Fitting the Jacobian lens."""
