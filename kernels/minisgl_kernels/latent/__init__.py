"""Latent attention (MLA): sparse, to the keys that an indexer chooses, or dense, absorbed or expanded."""
