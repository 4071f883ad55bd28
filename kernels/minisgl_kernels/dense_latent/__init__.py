"""Latent attention (MLA) to all earlier tokens, in its two forms: absorbed and expanded."""
