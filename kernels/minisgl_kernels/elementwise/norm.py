from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Norm the last dimension. The weight has the dtype of `hidden`, or is float32."""
    if weight.dtype != hidden.dtype:
        return F.rms_norm(hidden.float(), weight.shape, weight, eps).to(hidden.dtype)
    return F.rms_norm(hidden, weight.shape, weight, eps)


def add_normed(
    residual: Tensor,
    update: Tensor,
    norm: Norm,
    scale: Tensor | None = None,
    branch_weights: Tensor | None = None,
) -> Tensor:
    """Replace `residual` [tokens, width] by (residual + norm(update)) x scale, computed in float32.

    `scale` holds one number. With `branch_weights` [2 x width], `update` is two branches [2, tokens, width].
    Each is normed with its half of those weights, and their sum is the update.
    """
    update = update.float()
    if branch_weights is not None:
        first, second = (
            rms_norm(branch, weight.float(), norm.eps)
            for branch, weight in zip(update, branch_weights.chunk(2), strict=True)
        )
        update = first + second
    total = rms_norm(update, norm.weight.float(), norm.eps).add_(residual)
    return residual.copy_(total if scale is None else total.mul_(scale))
