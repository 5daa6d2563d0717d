"""Starts and supervises the processes of the service on this machine. Needs no FastAPI."""
