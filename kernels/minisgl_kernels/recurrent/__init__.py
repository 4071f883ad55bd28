"""Kernels of mixers that keep a state of fixed size in place of a KV cache."""
