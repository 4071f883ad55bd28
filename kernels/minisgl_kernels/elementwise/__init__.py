"""Norms, activations, gates and rotary embeddings."""
