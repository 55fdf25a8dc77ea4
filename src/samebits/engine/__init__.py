"""Running requests: schedule, forward, sample, update."""
