"""Benchmarks of the optional features."""
