"""Fused MoE with no host sync: grids are sized for the worst routing, and spare programs leave at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.moe.experts import Stack, values_of
from minisgl_kernels.moe.experts_tiling import INVARIANT_TILING, fp8_tiling, gemv_tiling, widening_tiling
from minisgl_kernels.moe.fp8_grouped_gemm_triton import fp8_grouped_gemm, suits_fp8
from minisgl_kernels.moe.grouped_gemm_triton import grouped_gemm
from minisgl_kernels.moe.grouping_triton import Groups, group_pairs
from minisgl_kernels.moe.one_token_triton import down_gemv, gate_up_gemv
from minisgl_kernels.pdl_triton import wait_for_inputs


def run_experts(
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    norm: Norm | None = None,
    accumulate: bool = True,
) -> None:
    first, second = values_of(gate_up), values_of(down)
    if len(hidden) == 1 and torch.int8 not in (first.dtype, second.dtype):
        widen = gemv_tiling(2, first.shape[2], first.element_size(), True)
        narrow = gemv_tiling(choices.shape[1], second.shape[2], second.element_size(), False)
        if widen and narrow:
            widened = gate_up_gemv(hidden, norm, gate_up, choices, widen)
            down_gemv(widened, down, choices, weights, out, accumulate, narrow)
            return
    groups = group_pairs(choices, len(first))
    widened = _multiply(rms_norm(hidden, *norm) if norm else hidden, gate_up, groups, gated=True)
    combine(_multiply(widened, down, groups, gated=False), weights, out, accumulate)


def invariant_run_experts(
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    norm: Norm | None = None,
    accumulate: bool = True,
) -> None:
    groups = group_pairs(choices, len(values_of(gate_up)))
    hidden = rms_norm(hidden, *norm) if norm else hidden
    widened = grouped_gemm(hidden, gate_up, groups, True, INVARIANT_TILING)
    combine(grouped_gemm(widened, down, groups, False, INVARIANT_TILING), weights, out, accumulate)


def _multiply(inputs: Tensor, stack: Stack, groups: Groups, gated: bool) -> Tensor:
    if groups.tokens > 1 and suits_fp8(stack):
        return fp8_grouped_gemm(inputs, stack, groups, gated, fp8_tiling(groups.pairs, groups.experts, gated))
    # A scale's partial sums would not fit the registers beside a large tile's totals.
    large = (
        isinstance(stack, Tensor) and inputs.element_size() == 2 and card_of(inputs.device).has_large_tiles
    )
    tiling = widening_tiling(groups.pairs, groups.experts, gated, large)
    return grouped_gemm(inputs, stack, groups, gated, tiling)


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs()
    total = tl.load(out + token * WIDTH + columns, columns < WIDTH).to(tl.float32) if ACCUMULATE else 0.0
    for place in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + place
        total += tl.load(weights + pair) * tl.load(outputs + pair * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def combine(outputs: Tensor, weights: Tensor, out: Tensor, accumulate: bool) -> None:
    """Write or add each token's weighted sum of its pairs' outputs to `out`."""
    tokens, width = out.shape
    _combine[(tokens, cdiv(width, 1024))](
        *(outputs, weights, out, accumulate, weights.shape[1], width, 1024),
        launch_pdl=card_of(out.device).supports_pdl,
    )
