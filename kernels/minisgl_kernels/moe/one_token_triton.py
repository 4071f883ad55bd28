"""One token's experts as two GEMVs, which also apply the norm, the weighted sum and the residual.

Latency is the bound, so a program asks for all of its weights at once, and holds them in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.activation_triton import activate
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.fp8.widen_triton import widen_fp8
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.moe.experts import values_of
from minisgl_kernels.moe.experts_tiling import GemvTiling
from minisgl_kernels.moe.weight_tiles_triton import load_scales, load_tile, stack_arguments
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _load_rows(
    matrices: tl.tensor,
    scales: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    matrix: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load this program's rows of one [N, K] matrix of the stack, and their scales [rows or 1, groups]."""
    start, first = matrix.to(tl.int64) * N, tl.program_id(0) * BLOCK_N
    rows = start + tl.minimum(first + tl.arange(0, BLOCK_N), N - 1)
    tile = load_tile(matrices, rows, 0, K, BLOCK_K, GEMV=True)
    if scales is None:
        tile_scales = tl.full((1, 1), 1.0, tl.float32)
    elif GROUP_K is None:
        tile_scales = tl.load(scales + rows[:, None])
    else:
        groups = tl.minimum(tl.arange(0, BLOCK_K // GROUP_K), K // GROUP_K - 1)[None, :]
        scaled = start + first if GROUP_N % BLOCK_N == 0 else rows[:, None]
        tile_scales = load_scales(scales, scaled, groups, K, GROUP_N, GROUP_K)
    return tile, tile_scales


@triton.jit
def _sum_runs(tile: tl.tensor, scales: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Multiply rows by the input, and sum and scale each run of eight, which one thread holds."""
    RUNS: tl.constexpr = tile.shape[1] // 8
    runs = tl.sum(tl.reshape(widen_fp8(tile, tl.float32) * x, (tile.shape[0], RUNS, 8)), 2)
    spread = tl.broadcast_to(scales[:, :, None], (scales.shape[0], scales.shape[1], RUNS // scales.shape[1]))
    return runs * tl.reshape(spread, (scales.shape[0], RUNS))


@triton.jit
def weighted_biases(
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    PER_TOKEN: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Add up some columns of the chosen experts' down biases, each times its expert's weight."""
    total = tl.zeros(columns.shape, tl.float32)
    for place in tl.static_range(PER_TOKEN):
        expert = tl.load(choices + place, cache_modifier=".cg")
        total += tl.load(weights + place, cache_modifier=".cg") * tl.load(
            bias + expert * N + columns, columns < N
        )
    return total


@triton.jit
def _gate_up_gemv(
    hidden: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    matrices: tl.tensor,
    scales: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    bias: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program computes a few gated outputs of one chosen expert."""
    place, offs_k = tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    if norm is not None:
        gains = tl.load(norm + offs_k, offs_k < K, other=0.0)
    wait_for_inputs()
    matrix = 2 * tl.load(choices + place)
    x = tl.load(hidden + offs_k, offs_k < K, other=0.0).to(tl.float32)
    gates, gate_scales = _load_rows(matrices, scales, GROUP_N, GROUP_K, matrix, N, K, BLOCK_N, BLOCK_K)
    ups, up_scales = _load_rows(matrices, scales, GROUP_N, GROUP_K, matrix + 1, N, K, BLOCK_N, BLOCK_K)
    if norm is not None:
        x *= tl.rsqrt(tl.sum(x * x) / K + eps) * gains.to(tl.float32)
    gate, up = tl.sum(_sum_runs(gates, gate_scales, x), 1), tl.sum(_sum_runs(ups, up_scales, x), 1)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if bias is not None:
        gate += tl.load(bias + matrix * N + columns, columns < N)
        up += tl.load(bias + (matrix + 1) * N + columns, columns < N)
    tl.store(out + place * N + columns, activate(gate, up, ACTIVATION), columns < N)


@triton.jit
def _down_gemv(
    inputs: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program computes a few outputs, summed over all the chosen experts."""
    columns, offs_k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    # `_gate_up_gemv` waited for the routing and the residual before it let this kernel start, so they and the
    # weights can load while it runs. Both are read past L1, which may still hold an earlier layer's.
    tiles, shares, xs = (), (), ()
    for place in tl.static_range(PER_TOKEN):
        expert = tl.load(choices + place, cache_modifier=".cg")
        tiles += (_load_rows(matrices, scales, GROUP_N, GROUP_K, expert, N, K, BLOCK_N, BLOCK_K),)  # type: ignore[assignment]
        shares += (tl.load(weights + place, cache_modifier=".cg"),)  # type: ignore[assignment]
    residual = tl.load(out + columns, columns < N, cache_modifier=".cg") if ACCUMULATE else 0.0
    if bias is not None:
        residual += weighted_biases(bias, choices, weights, columns, PER_TOKEN, N)
    wait_for_inputs()
    for place in tl.static_range(PER_TOKEN):
        xs += (tl.load(inputs + place * K + offs_k, offs_k < K, other=0.0),)  # type: ignore[assignment]
    acc = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32)
    for place in tl.static_range(PER_TOKEN):
        acc += _sum_runs(tiles[place][0], tiles[place][1] * shares[place], xs[place].to(tl.float32))
    tl.store(out + columns, residual + tl.sum(acc, 1), columns < N)


def gate_up_gemv(
    hidden: Tensor,
    norm: Norm | None,
    stack: Tensor | Quantised,
    bias: Tensor | None,
    choices: Tensor,
    activation: Activation,
    tiling: GemvTiling,
) -> Tensor:
    """Turn one token [1, hidden] into its experts' gated outputs [per_token, width]."""
    per_token, n, k = choices.shape[1], values_of(stack).shape[1] // 2, hidden.shape[1]
    out = hidden.new_empty(per_token, n)
    _gate_up_gemv[(cdiv(n, tiling.block_n), per_token)](
        *(hidden, *(norm or (None, 0)), *stack_arguments(stack), bias, choices, out, activation),
        *(n, k, tiling.block_n, _whole_row(k)),
        num_warps=tiling.warps,
        launch_pdl=card_of(hidden.device).supports_pdl,
    )
    return out


def down_gemv(
    inputs: Tensor,
    stack: Tensor | Quantised,
    bias: Tensor | None,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    accumulate: bool,
    tiling: GemvTiling,
) -> None:
    """Project what `gate_up_gemv` has just returned, and write or add the weighted sum to `out`."""
    (per_token, k), n = inputs.shape, out.shape[1]
    _down_gemv[(cdiv(n, tiling.block_n),)](
        *(inputs, *stack_arguments(stack), bias, choices, weights, out, accumulate),
        *(per_token, n, k, tiling.block_n, _whole_row(k)),
        num_warps=tiling.warps,
        launch_pdl=card_of(out.device).supports_pdl,
    )


def _whole_row(k: int) -> int:
    return max(8, 1 << (k - 1).bit_length())
