"""Converts FP8 weights to wider floats inside a kernel, also on Ampere, where Triton has no e4m3 type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import Card


def fp8_argument(values: Tensor, card: Card) -> Tensor:
    """View FP8 values as a kernel on this card can take them: as they are, or as bytes."""
    return values if card.has_fp8 else values.view(torch.uint8)


@triton.jit
def widen_fp8(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert a tile of an `fp8_argument` to `dtype`, exactly. A tile of other floats is simply cast.

    A byte's sign, exponent and mantissa are moved into those of a 16-bit float, and a product then makes up
    for its larger exponent bias. That holds for subnormal numbers too. Only NaN is lost: it becomes 480.
    """
    if tile.dtype == tl.uint8:
        bits = tile.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True)  # repeats the sign
        if dtype == tl.bfloat16:
            tile = (bits << 4 & 0x87F0).to(tl.bfloat16, bitcast=True) * 2.0**120
        else:
            tile = (bits << 7 & 0xBF80).to(tl.float16, bitcast=True) * 2.0**8
    return tile.to(dtype)
