"""The loop that keeps the scheduler and the device busy at the same time."""
