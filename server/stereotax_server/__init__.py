"""The HTTP server, which validates and stores jobs, and the launcher of the whole service.

This file imports nothing, since a base or worker-only install imports parts of `launcher`.
"""
