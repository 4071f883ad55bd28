"""Decides what each step computes. Pure: no tensors, I/O, clock or randomness."""
