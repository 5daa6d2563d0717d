"""The backends that compute a lab's jobs: in this process, or on a service."""
