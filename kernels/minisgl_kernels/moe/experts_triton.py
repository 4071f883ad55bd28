"""Fused MoE with no host sync: grids are sized for the worst routing, and spare programs leave at once."""

from typing import TypeGuard

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import SILU, Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.four_bit.gemv_triton import gemv_takes
from minisgl_kernels.gemm.four_bit.linear import FourBit, Kind
from minisgl_kernels.moe import experts_tiling as rules
from minisgl_kernels.moe.experts import Biases, Stack, values_of
from minisgl_kernels.moe.four_bit_grouped_gemm_triton import four_bit_grouped_gemm
from minisgl_kernels.moe.four_bit_one_token_triton import four_bit_down_gemv, four_bit_gate_up_gemv
from minisgl_kernels.moe.fp8_grouped_gemm_triton import fp8_grouped_gemm, suits_fp8
from minisgl_kernels.moe.grouped_gemm_triton import grouped_gemm
from minisgl_kernels.moe.grouping_triton import Groups, group_pairs
from minisgl_kernels.moe.mxfp4_one_token_triton import mxfp4_down_gemv, mxfp4_gate_up_gemv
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
    activation: Activation = SILU,
    biases: Biases = (None, None),
) -> None:
    if (
        len(hidden) == 1
        and _is_mxfp4(gate_up)
        and _is_mxfp4(down)
        and biases[0] is not None
        and hidden.itemsize == 2
    ):
        # Only gpt-oss has biases, and these GEMVs were timed only at its width.
        widened = mxfp4_gate_up_gemv(hidden, norm, gate_up, biases[0], choices, activation)
        mxfp4_down_gemv(widened, down, biases[1], choices, weights, out, accumulate)
        return
    if len(hidden) == 1:
        first, second = (
            _gemv_tiling(hidden, gate_up, choices, True),
            _gemv_tiling(hidden, down, choices, False),
        )
        if first and second:
            if isinstance(gate_up, FourBit):
                widened = four_bit_gate_up_gemv(hidden, norm, gate_up, biases[0], choices, activation, first)
            else:
                widened = gate_up_gemv(hidden, norm, gate_up, biases[0], choices, activation, first)
            if isinstance(down, FourBit):
                four_bit_down_gemv(widened, down, biases[1], choices, weights, out, accumulate, second)
            else:
                down_gemv(widened, down, biases[1], choices, weights, out, accumulate, second)
            return
    groups = group_pairs(choices, len(values_of(gate_up)))
    hidden = rms_norm(hidden, *norm) if norm else hidden
    widened = _multiply(hidden, gate_up, biases[0], groups, activation)
    combine(_multiply(widened, down, biases[1], groups, None), weights, out, accumulate)


def invariant_run_experts(
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    norm: Norm | None = None,
    accumulate: bool = True,
    activation: Activation = SILU,
    biases: Biases = (None, None),
) -> None:
    groups = group_pairs(choices, len(values_of(gate_up)))
    hidden = rms_norm(hidden, *norm) if norm else hidden
    widened = _invariant_multiply(hidden, gate_up, biases[0], groups, activation)
    combine(_invariant_multiply(widened, down, biases[1], groups, None), weights, out, accumulate)


def _is_mxfp4(stack: Stack) -> TypeGuard[FourBit]:
    return isinstance(stack, FourBit) and stack.kind is Kind.MXFP4


def _gemv_tiling(hidden: Tensor, stack: Stack, choices: Tensor, gated: bool) -> rules.GemvTiling | None:
    if isinstance(stack, FourBit):
        return rules.four_bit_gemv_tiling(choices.shape[1], stack.k, gemv_takes(stack, hidden), gated)
    values = values_of(stack)
    return rules.gemv_tiling(2 if gated else choices.shape[1], values.shape[2], values.element_size(), gated)


def _multiply(
    inputs: Tensor, stack: Stack, bias: Tensor | None, groups: Groups, activation: Activation | None
) -> Tensor:
    sizes, large = (groups.pairs, groups.experts), card_of(inputs.device).has_large_tiles
    gated = activation is not None
    if isinstance(stack, FourBit):
        return four_bit_grouped_gemm(
            inputs, stack, bias, groups, activation, rules.four_bit_tiling(*sizes, large)
        )
    if groups.tokens > 1 and suits_fp8(stack):
        return fp8_grouped_gemm(inputs, stack, bias, groups, activation, rules.fp8_tiling(*sizes, gated))
    # A scale's partial sums would not fit the registers beside a large tile's totals.
    large &= isinstance(stack, Tensor) and inputs.element_size() == 2
    return grouped_gemm(inputs, stack, bias, groups, activation, rules.widening_tiling(*sizes, gated, large))


def _invariant_multiply(
    inputs: Tensor, stack: Stack, bias: Tensor | None, groups: Groups, activation: Activation | None
) -> Tensor:
    if isinstance(stack, FourBit):
        return four_bit_grouped_gemm(inputs, stack, bias, groups, activation, rules.INVARIANT_FOUR_BIT_TILING)
    return grouped_gemm(inputs, stack, bias, groups, activation, rules.INVARIANT_TILING)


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
