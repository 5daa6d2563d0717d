"""Persistent state: specs, results and artifacts in `blobs`, and the service's own in `redis`."""
