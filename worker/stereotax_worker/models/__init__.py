"""Loading a model, and what differs between families and devices."""
