"""Benchmarks of faults, start-up and memory."""
