"""GEMMs with an FP8 weight. One row is multiplied as it is; more are rounded to FP8 for the tensor cores.

Where the card has no FP8, or the result is wider than the inputs, the weight is widened instead.
"""

import functools
import math

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import Card, card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.fp8.cublas_triton import cublas_takes, fp8_by_cublas, widen_rows
from minisgl_kernels.gemm.fp8.inputs_triton import round_inputs
from minisgl_kernels.gemm.fp8.tiling import (
    INVARIANT_TILING,
    INVARIANT_WIDENING_TILING,
    choose_tiling,
    suits_cublas,
    suits_workspace,
    widening_tiling,
)
from minisgl_kernels.gemm.fp8.widen_triton import fp8_argument, widen_fp8
from minisgl_kernels.gemm.linear_tiling import Tiling
from minisgl_kernels.gemm.linear_triton import find_blocks, store_tile, weight_rows
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.gemm.workspace_triton import finish, through_workspace
from minisgl_kernels.pdl_triton import prefetch, wait_for_inputs

_INPUT_GROUP = 128  # how many inputs share a scale at most, if the weight's scales are by channel


@triton.jit
def _one_fp8_row(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A GEMV. A thread takes runs of eight along K, and scales each run's sum once."""
    offs_n = weight_rows(tl.program_id(0), N, ACTIVATION, BLOCK_N)[:, None]
    offs_k = tl.max_contiguous(tl.arange(0, BLOCK_K), 8)[None, :]
    weight += offs_n.to(tl.int64) * K
    scales += offs_n if BY_CHANNEL else offs_n // GROUP_N * (K // GROUP_K)
    tile = tl.load(weight + offs_k, offs_k < K, other=0.0, eviction_policy="evict_first")
    groups = tl.arange(0, 1 if BY_CHANNEL else BLOCK_K // GROUP_K)[None, :]
    tile_scales = tl.load(scales + tl.minimum(groups, K // GROUP_K - 1))
    if norm is not None:
        gains = tl.load(norm + offs_k, offs_k < K, other=0.0)
    wait_for_inputs()
    acc, squares = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for first in tl.static_range(0, K, BLOCK_K):
        at, current = first + offs_k, tile
        if not BY_CHANNEL:
            scale = tl.broadcast_to(tile_scales[:, :, None], (BLOCK_N, BLOCK_K // GROUP_K, GROUP_K // 8))
        x = tl.load(inputs + at, at < K, other=0.0).to(tl.float32)
        if norm is not None:
            squares += x * x
            x *= gains.to(tl.float32)
        if first + BLOCK_K < K:
            tile = tl.load(weight + at + BLOCK_K, at + BLOCK_K < K, other=0.0, eviction_policy="evict_first")
            if not BY_CHANNEL:
                following = (first + BLOCK_K) // GROUP_K + groups
                tile_scales = tl.load(scales + tl.minimum(following, K // GROUP_K - 1))
            if norm is not None:
                gains = tl.load(norm + at + BLOCK_K, at + BLOCK_K < K, other=0.0)
        runs = tl.sum(tl.reshape(widen_fp8(current, tl.float32) * x, (BLOCK_N, BLOCK_K // 8, 8)), 2)
        acc += runs if BY_CHANNEL else runs * tl.reshape(scale, runs.shape)
    sums = tl.sum(acc * tile_scales if BY_CHANNEL else acc, 1)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    store_tile(sums[None, :], bias, out, tl.program_id(0), True, N, ACTIVATION, ACCUMULATE)


@triton.jit(do_not_specialize=("num_rows", "padded_rows"))
def _fp8_rows(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    padded_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """An FP8 GEMM. The tensor cores' sums are coarse, so each group's is scaled and added up in float32."""
    block, row_block = find_blocks(num_rows, BLOCK_M)
    rows, offs_n = row_block * BLOCK_M + tl.arange(0, BLOCK_M), weight_rows(block, N, ACTIVATION, BLOCK_N)
    real, offs_k = rows < num_rows, tl.arange(0, GROUP_K)
    weight += offs_n.to(tl.int64)[None, :] * K
    if PREFETCH_K:
        prefetch(weight + tl.minimum(tl.arange(0, PREFETCH_K // 128)[:, None] * 128, K - 1))
    ONE_SCALE: tl.constexpr = ACTIVATION is None and GROUP_N % BLOCK_N == 0
    scales += (block * BLOCK_N if ONE_SCALE else offs_n) // GROUP_N * (1 if BY_CHANNEL else K // GROUP_K)
    wait_for_inputs()
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in tl.range(0, K // GROUP_K, BLOCK_K // GROUP_K, num_stages=STAGES):
        for step in tl.static_range(BLOCK_K // GROUP_K):
            at = (first + step) * GROUP_K + offs_k
            x = tl.load(inputs + rows[:, None] * K + at[None, :], real[:, None], other=0.0)
            partial = tl.dot(x, tl.load(weight + at[:, None]))
            row_scales = tl.load(input_scales + (first + step) * padded_rows + rows, real, other=0.0)
            if BY_CHANNEL:
                acc += partial * row_scales[:, None]
            elif ONE_SCALE:
                acc += partial * (row_scales * tl.load(scales + first + step))[:, None]
            else:
                weight_scales = tl.load(scales + first + step)
                acc += partial * row_scales[:, None] * weight_scales[None, :]
    if BY_CHANNEL:
        acc *= tl.load(scales)[None, :]
    store_tile(
        acc, bias, out + rows[:, None].to(tl.int64) * N, block, real[:, None], N, ACTIVATION, ACCUMULATE
    )


@triton.jit(do_not_specialize=("num_rows",))
def _widened_rows(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A GEMM in the inputs' type, which widens the weight in registers. `BLOCK_K` divides `GROUP_K`."""
    block, row_block = find_blocks(num_rows, BLOCK_M)
    rows, offs_n = (
        row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        weight_rows(block, N, ACTIVATION, BLOCK_N),
    )
    inputs += rows.to(tl.int64) * K + tl.arange(0, BLOCK_K)[None, :]
    weight += offs_n.to(tl.int64)[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
    scales += offs_n // GROUP_N * (1 if BY_CHANNEL else K // GROUP_K)
    wait_for_inputs()
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        x = tl.load(inputs + first, rows < num_rows, other=0.0)
        tile = widen_fp8(tl.load(weight + first), x.dtype)
        if BY_CHANNEL:
            acc = tl.dot(x, tile, acc, input_precision="ieee")
        else:
            acc += tl.dot(x, tile, input_precision="ieee") * tl.load(scales + first // GROUP_K)[None, :]
    if BY_CHANNEL:
        acc *= tl.load(scales)[None, :]
    store_tile(acc, bias, out + rows.to(tl.int64) * N, block, rows < num_rows, N, ACTIVATION, ACCUMULATE)


def fp8_linear(inputs: Tensor, weight: Quantised, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    m, (n, k), card = inputs.shape[0], weight.values.shape, card_of(inputs.device)
    if m > 1 and _widens(inputs, epilogue, card):
        if suits_workspace(m) and not _has_wide_result(inputs, epilogue):
            return through_workspace(inputs, n, functools.partial(widen_rows, weight, card), bias, epilogue)
        tiling = widening_tiling(m, n, inputs.element_size(), card)
    elif suits_cublas(m, n, card) and cublas_takes(weight, inputs.dtype):
        return finish(fp8_by_cublas(inputs, epilogue.norm, weight), bias, epilogue)
    else:
        tiling = choose_tiling(m, n, k, card)
    return _launch(inputs, weight, bias, epilogue, tiling, card)


def invariant_fp8_linear(
    inputs: Tensor, weight: Quantised, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    card = card_of(inputs.device)
    tiling = INVARIANT_WIDENING_TILING if _widens(inputs, epilogue, card) else INVARIANT_TILING
    return _launch(inputs, weight, bias, epilogue, tiling, card)


def _has_wide_result(inputs: Tensor, epilogue: Epilogue) -> bool:
    """Whether the result is to be more precise than the inputs, as logits are."""
    return epilogue.out is not None and epilogue.out.dtype != inputs.dtype


def _widens(inputs: Tensor, epilogue: Epilogue, card: Card) -> bool:
    return not card.has_fp8 or _has_wide_result(inputs, epilogue)


def _launch(
    inputs: Tensor, weight: Quantised, bias: Tensor | None, epilogue: Epilogue, tiling: Tiling, card: Card
) -> Tensor:
    m, (n, k), (norm, activation, out, accumulate) = inputs.shape[0], weight.values.shape, epilogue
    width, by_channel = n // 2 if activation else n, weight.by_channel
    out = inputs.new_empty(m, width) if out is None else out
    grid = (cdiv(n, tiling.block_n) * cdiv(m, tiling.block_m),)
    group = math.gcd(k, _INPUT_GROUP) if by_channel else weight.group_k
    tensors = (fp8_argument(weight.values, card), weight.scales, bias, out)
    constants = (width, k, activation, accumulate, by_channel, weight.group_n, group, tiling.block_n)
    options = {"num_warps": tiling.warps, "launch_pdl": card.supports_pdl}
    if tiling.block_m == 1:
        _one_fp8_row[grid](inputs, *tensors, *(norm or (None, 0)), *constants, tiling.block_k, **options)
    elif _widens(inputs, epilogue, card):
        _widened_rows[grid](
            *(rms_norm(inputs, *norm) if norm else inputs, *tensors, m, *constants),
            *(math.gcd(group, tiling.block_k), tiling.block_m, tiling.stages),
            **options,
        )
    else:
        values, scales = round_inputs(inputs, norm, group)
        block_k = group if k % tiling.block_k else tiling.block_k
        _fp8_rows[grid](
            *(values, scales, *tensors, m, len(values), *constants),
            *(block_k, tiling.prefetch_k, tiling.block_m, tiling.stages),
            **options,
        )
    return out
