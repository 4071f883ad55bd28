from torch import Tensor


def soft_cap(logits: Tensor, cap: float) -> None:
    """Replace contiguous float32 `logits` by cap x tanh(logits / cap), which stays within ±cap."""
    logits.div_(cap).tanh_().mul_(cap)
