"""Drafters that read the model's own hidden states: MTP and EAGLE-3."""
