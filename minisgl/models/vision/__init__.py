"""Vision towers: what a config says of one, and transformers' modules that run it."""
