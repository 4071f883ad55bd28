"""Attention over the paged cache: one protocol, and a module for each backend."""
