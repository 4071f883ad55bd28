from typing import NamedTuple

import torch
from torch import Tensor

from minisgl_kernels.dispatch import with_triton_twin


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@with_triton_twin
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(hidden.dtype)
