"""The worker process: leases tasks from Redis, computes them and commits their results."""
