"""Attention sinks in PyTorch. A sink is a learned score that joins a head's softmax, and has no value."""

import torch.nn.functional as F
from torch import Tensor

_PADDING = 8  # PyTorch's fused kernels want a head size that is a multiple of this


def attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """`scaled_dot_product_attention`, with `sinks` that broadcast to all of q's dimensions but the last.

    The sink becomes one more key, which scores through one more dimension. A mask could hold the sinks too,
    but it would need a copy for each head.
    """
    dim, grouped = q.shape[-1], q.shape[1] != k.shape[1]
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=grouped)
    scale = scale or dim**-0.5
    q, k, v = F.pad(q, (0, _PADDING)), F.pad(k, (0, _PADDING, 0, 1)), F.pad(v, (0, _PADDING, 0, 1))
    scores = sinks.float() / scale
    # A second dimension takes what rounding leaves of the score: in bfloat16, up to 3% of the sink's weight.
    q[..., dim], q[..., dim + 1], k[..., -1, dim : dim + 2] = scores, scores - scores.to(q.dtype), 1
    visible = None if visible is None else F.pad(visible, (0, 1), value=True)
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=grouped)[..., :dim]
