"""The state of the service in Redis: job records, the scheduler, workers, users and quotas."""
