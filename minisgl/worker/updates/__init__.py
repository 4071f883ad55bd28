"""Changes a running worker's weights and adapters, in place, so that its CUDA graphs stay valid."""
