"""A grouped GEMM on FP8 tensor cores. The weights need no conversion, and the inputs are rounded to FP8."""

from typing import TypeGuard

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.gemm.fp8.inputs_triton import round_inputs
from minisgl_kernels.gemm.linear_triton import store_tile
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.moe.experts import Stack
from minisgl_kernels.moe.experts_tiling import GroupedTiling
from minisgl_kernels.moe.grouping_triton import Groups, find_pairs
from minisgl_kernels.moe.weight_tiles_triton import load_scales, load_tile
from minisgl_kernels.pdl_triton import wait_for_inputs

_GROUP = 128


@triton.jit(do_not_specialize=("padded_rows", "num_tokens"))
def _fp8_grouped_gemm(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    padded_rows: int,
    matrices: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program computes a block of outputs for a block of one expert's pairs."""
    HALVES: tl.constexpr = 2 if ACTIVATION is not None else 1
    OUTPUTS: tl.constexpr = BLOCK_N // HALVES
    tl.static_assert(GROUP % OUTPUTS == 0, "a tile's outputs must lie in one block of scales")
    # Hopper's FP8 instruction takes 64 rows on its left, so for fewer pairs the weight goes there.
    SWAPPED: tl.constexpr = BLOCK_PAIRS < 64
    tile, block = tl.program_id(0) // (N // OUTPUTS), tl.program_id(0) % (N // OUTPUTS)
    wait_for_inputs()
    expert, pairs, real = find_pairs(tile, members, counts, num_tokens, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    rows, first_n = pairs.to(tl.int32) // PAIRS_PER_INPUT, expert * HALVES * N + block * OUTPUTS
    inputs += rows.to(tl.int64)[:, None] * K + tl.arange(0, GROUP)[None, :]
    # Gate and up rows alternate, as `store_tile` expects them.
    half = tl.arange(0, BLOCK_N) % HALVES
    offs_n = first_n + tl.arange(0, BLOCK_N) // HALVES + half * N
    acc = tl.zeros((BLOCK_N, BLOCK_PAIRS) if SWAPPED else (BLOCK_PAIRS, BLOCK_N), tl.float32)
    for group in tl.range(K // GROUP, num_stages=STAGES):
        x = tl.load(inputs + group * GROUP, real[:, None], other=0.0)
        weight = load_tile(matrices, offs_n, group * GROUP, K, GROUP)
        row_scales = tl.load(input_scales + group * padded_rows + rows)
        if BY_CHANNEL:
            weight_scales = tl.full((1,), 1.0, tl.float32)
        else:
            weight_scales = load_scales(scales, first_n, group, K, GROUP, GROUP)
            up_scale = load_scales(scales, first_n + (HALVES - 1) * N, group, K, GROUP, GROUP)
            weight_scales = tl.where(half == 0, weight_scales, up_scale)
        if SWAPPED:
            acc = tl.fma(tl.dot(weight, tl.trans(x)), weight_scales[:, None] * row_scales[None, :], acc)
        else:
            acc = tl.fma(tl.dot(x, tl.trans(weight)), row_scales[:, None] * weight_scales[None, :], acc)
    sums = tl.trans(acc) if SWAPPED else acc
    if BY_CHANNEL:
        sums *= tl.load(scales + offs_n)[None, :]
    if bias is not None:
        bias += expert * HALVES * N
    store_tile(sums, bias, out + pairs[:, None] * N, block, real[:, None], N, ACTIVATION, False)


def suits_fp8(stack: Stack) -> TypeGuard[Quantised]:
    """Whether the card multiplies FP8, and a stack is whole blocks of it, scaled by block or by channel."""
    if not isinstance(stack, Quantised) or not card_of(stack.values.device).has_fp8:
        return False
    if stack.by_channel:
        return stack.values.shape[1] % _GROUP == stack.group_k % _GROUP == 0
    return stack.group_n == stack.group_k == _GROUP


def fp8_grouped_gemm(
    inputs: Tensor,
    stack: Quantised,
    bias: Tensor | None,
    groups: Groups,
    activation: Activation | None,
    tiling: GroupedTiling,
) -> Tensor:
    """`grouped_gemm` for a stack that `suits_fp8`."""
    _, rows, k = stack.values.shape
    values, scales = round_inputs(inputs, None, _GROUP)
    out = inputs.new_empty(groups.pairs, rows // 2 if activation else rows)
    _fp8_grouped_gemm[(groups.most_tiles(tiling.block_pairs) * (rows // tiling.block_n),)](
        *(
            values,
            scales,
            len(values),
            *stack[:2],
            bias,
            out,
            *groups[:4],
            groups.pairs // len(inputs),
            activation,
        ),
        *(stack.by_channel, out.shape[1], k, _GROUP, tiling.block_pairs, tiling.block_n, tiling.stages),
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return out
