"""The service: workers, stream tasks, checkpoints, recovery and metrics."""
