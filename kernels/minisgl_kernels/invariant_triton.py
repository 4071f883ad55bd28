"""One instruction of the tensor cores, one chain of sums along the whole depth. Tiles can't change that."""

from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.linear_tiling import invariant_tiling
from minisgl_kernels.linear_triton import multiply
from minisgl_kernels.norm import Norm
from minisgl_kernels.norm_triton import rms_norm


def invariant_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    tiling = invariant_tiling(len(inputs), len(weight), weight.element_size(), card_of(inputs.device))
    return multiply(
        rms_norm(inputs, *norm) if norm else inputs, weight, bias, None, gated, out, accumulate, tiling
    )
