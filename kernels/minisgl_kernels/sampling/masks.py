import torch
from torch import Tensor


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Apply token bitmasks in place: set the logit of each token whose bit is 0 to -inf.

    `rows` lists the rows of `logits` to mask, and `masks` is int32, [len(rows), cdiv(vocabulary, 32)].
    """
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device)
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -torch.inf)
