"""LoRA adapters on the device: different ones, and the base model, in one batch."""
