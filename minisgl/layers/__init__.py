"""The parts of a transformer. Each declares the checkpoint tensors that it is made of."""
