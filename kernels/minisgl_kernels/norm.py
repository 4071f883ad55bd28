import torch
from torch import Tensor

from minisgl_kernels.dispatch import with_triton_twin


@with_triton_twin
def rms_norm(hidden: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
    """Normalise each row of `hidden`, after adding `update` to it in place."""
    if update is not None:
        hidden += update
    wide = hidden.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(hidden.dtype)
