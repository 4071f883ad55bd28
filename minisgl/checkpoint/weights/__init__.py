"""Finds a checkpoint's tensors, and loads them into a model."""
