"""From a checkpoint to a decoder. Only `decoder` and `loader` need torch."""
