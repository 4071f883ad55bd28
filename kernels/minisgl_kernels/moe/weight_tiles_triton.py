"""Reads tiles of the experts' weights, in each format that a stack can have."""

from typing import Any

import triton
import triton.language as tl

from minisgl_kernels.card import card_of
from minisgl_kernels.gemm.fp8_widen_triton import fp8_argument
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.moe.experts import Stack


def stack_arguments(stack: Stack) -> tuple[Any, ...]:
    """Spell a stack as the kernels take it: `matrices`, `scales`, `GROUP_N` and `GROUP_K`.

    `GROUP_K` is None if one scale serves a whole row.
    """
    if not isinstance(stack, Quantised):
        return stack, None, None, None
    values = fp8_argument(stack.values, card_of(stack.values.device)) if not stack.is_packed else stack.values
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
    if matrices.dtype.element_ty == tl.int8:
        at = first // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        pairs = tl.load(matrices + rows[:, None] * (K // 2) + at).to(tl.int32)
        tile = tl.interleave((pairs << 28 >> 28).to(tl.float32), (pairs >> 4).to(tl.float32))
    else:
        # A GEMV's thread takes runs of eight, as it does of the inputs, so that threads exchange nothing.
        at = first + tl.max_contiguous(tl.arange(0, BLOCK_K), 8 if GEMV else BLOCK_K)[None, :]
        tile = tl.load(
            matrices + rows[:, None] * K + at,
            (at < K) | (K % BLOCK_K == 0),
            other=0.0,
            eviction_policy="evict_first" if GEMV else "",
        )
    return tile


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
