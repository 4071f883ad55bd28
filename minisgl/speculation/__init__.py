"""Speculative decoding on the host: what to propose, and how much. Pure, as the scheduler is."""
