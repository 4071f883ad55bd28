"""Reads tiles of the experts' weights, as floats or FP8."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.gemm.fp8.widen_triton import fp8_argument
from minisgl_kernels.gemm.quantised import Quantised


def stack_arguments(stack: Tensor | Quantised) -> tuple[Any, ...]:
    """Spell a stack as the kernels take it: `matrices`, `scales`, `GROUP_N` and `GROUP_K`.

    `GROUP_K` is None if one scale serves a whole row.
    """
    if not isinstance(stack, Quantised):
        return stack, None, None, None
    values = fp8_argument(stack.values, card_of(stack.values.device))
    return values, stack.scales, stack.group_n, None if stack.by_channel else stack.group_k


@triton.jit
def load_tile(
    matrices: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GEMV: tl.constexpr = False,
) -> tl.tensor:
    """Load [rows, BLOCK_K] unscaled weights, from column `first` on. Rows count through the whole stack."""
    # A GEMV's thread takes runs of eight, as it does of the inputs, so that threads exchange nothing.
    at = first + tl.max_contiguous(tl.arange(0, BLOCK_K), 8 if GEMV else BLOCK_K)[None, :]
    return tl.load(
        matrices + rows[:, None] * K + at,
        (at < K) | (K % BLOCK_K == 0),
        other=0.0,
        eviction_policy="evict_first" if GEMV else "",
    )


@triton.jit
def load_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    K: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
) -> tl.tensor:
    """Load the scales of these rows of the stack, for these groups along K."""
    return tl.load(scales + rows // GROUP_N * (K // GROUP_K) + groups)
