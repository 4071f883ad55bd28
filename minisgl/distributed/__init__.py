"""The ranks of a tensor-parallel model: how they meet, and what they do together."""
