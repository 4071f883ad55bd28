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
