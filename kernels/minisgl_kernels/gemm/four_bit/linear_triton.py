"""GEMMs with a 4-bit weight. Few rows widen it in registers; many widen it in memory, for cuBLAS."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit import tiling as rules
from minisgl_kernels.gemm.four_bit.gemv_triton import gemv, gemv_takes
from minisgl_kernels.gemm.four_bit.linear import FourBit
from minisgl_kernels.gemm.four_bit.tiles_triton import (
    add_product,
    apply_factors,
    layout_of,
    prefetch_weights,
    read_weights,
)
from minisgl_kernels.gemm.linear_triton import find_blocks, store_tile, weight_rows
from minisgl_kernels.gemm.workspace_triton import through_workspace
from minisgl_kernels.pdl_triton import wait_for_inputs

_SUM_BLOCK = 512
_WIDEN_BLOCK = (16, 512)


@triton.jit(do_not_specialize=("num_rows",))
def _four_bit_rows(
    inputs: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Compute the GEMM transposed, since only the tensor cores' first operand can stay in registers."""
    block, row_block = find_blocks(num_rows, BLOCK_M)
    rows, offs_n = (
        row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        weight_rows(block, N, ACTIVATION, BLOCK_N),
    )
    STEPS: tl.constexpr = triton.cdiv(K, BLOCK_K) // SPLITS
    start = tl.program_id(1) * STEPS * BLOCK_K
    if PREFETCH_K:
        prefetch_weights(codes, table, offs_n, start, K, GROUP, HAS_ZEROS, min(PREFETCH_K, STEPS * BLOCK_K))
    wait_for_inputs()
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        first = start + step * BLOCK_K
        if TMA:
            x = inputs.load([row_block * BLOCK_M, first])
        else:
            at = first + tl.arange(0, BLOCK_K)[None, :]
            inside = rows < num_rows if K % BLOCK_K == 0 else (rows < num_rows) & (at < K)
            x = tl.load(inputs + rows.to(tl.int64) * K + at, inside, other=0.0)
        tile = read_weights(codes, table, offs_n, first, K, KIND, GROUP, HAS_ZEROS, BLOCK_K, x.dtype)
        acc = add_product(tile, tl.trans(x), acc)
    sums = apply_factors(tl.trans(acc), factors, offs_n[None, :])
    if SPLITS == 1:
        store_tile(sums, bias, out + rows.to(tl.int64) * N, block, rows < num_rows, N, ACTIVATION, ACCUMULATE)
    else:
        WIDTH: tl.constexpr = 2 * N if ACTIVATION is not None else N
        partials += (rows * SPLITS + tl.program_id(1)) * WIDTH
        store_tile(sums, None, partials, block, rows < num_rows, WIDTH, None, False)


@triton.jit
def _add_partials(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up a split-K's sums [M, splits, N] in a fixed order, and run the epilogue."""
    WIDTH: tl.constexpr = 2 * N if ACTIVATION is not None else N
    block, row = tl.program_id(0), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs()
    sums = tl.zeros((1, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (row * SPLITS + split) * WIDTH + columns, columns < WIDTH, other=0.0)
    store_tile(sums, bias, out + row * N, block, True, N, ACTIVATION, ACCUMULATE)


@triton.jit
def _widen_weight(
    codes: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    n: int,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(K, BLOCK_K)
    rows, first = (
        tl.program_id(0) // BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N),
        tl.program_id(0) % BLOCKS * BLOCK_K,
    )
    real = tl.minimum(rows, n - 1)
    tile = read_weights(codes, table, real, first, K, KIND, GROUP, HAS_ZEROS, BLOCK_K, out.dtype.element_ty)
    if factors is not None:
        tile = apply_factors(tile.to(tl.float32), factors, real[:, None])
    at = first + tl.arange(0, BLOCK_K)[None, :]
    wait_for_inputs()
    tl.store(out + rows[:, None].to(tl.int64) * K + at, tile, (rows[:, None] < n) & (at < K))


def four_bit_linear(inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    m, card, out = len(inputs), card_of(inputs.device), epilogue.out
    if m == 1 and gemv_takes(weight, inputs):
        return gemv(inputs, weight, bias, epilogue, rules.gemv_tiling(weight.n, weight.k, card))
    if rules.suits_cublas(m) and (out is None or out.dtype == inputs.dtype):
        return by_cublas(inputs, weight, bias, epilogue)
    return launch(inputs, weight, bias, epilogue, rules.choose_tiling(m, weight.n, weight.k, card))


def invariant_four_bit_linear(
    inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    return launch(inputs, weight, bias, epilogue, rules.INVARIANT_TILING)


def launch(
    inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue, tiling: rules.Tiling
) -> Tensor:
    """Multiply on the tensor cores, with the weight widened in registers."""
    m, n, (norm, activation, out, accumulate) = len(inputs), weight.n, epilogue
    tiling = rules.FLOAT32_TILING if inputs.dtype == torch.float32 else tiling
    inputs = rms_norm(inputs, *norm) if norm else inputs
    width, pdl = n // 2 if activation else n, card_of(inputs.device).supports_pdl
    out = inputs.new_empty(m, width) if out is None else out
    splits = math.gcd(tiling.splits, cdiv(weight.k, tiling.block_k))
    partials = inputs.new_empty(m, splits, n, dtype=torch.float32) if splits > 1 else None
    source = TensorDescriptor.from_tensor(inputs, [tiling.block_m, tiling.block_k]) if tiling.tma else inputs
    _four_bit_rows[cdiv(n, tiling.block_n) * cdiv(m, tiling.block_m), splits](
        *(source, *weight[:3], bias, out, partials, m, width, *layout_of(weight), activation, accumulate),
        *(*tiling[:4], splits, tiling.prefetch_k, tiling.tma),
        num_warps=tiling.warps,
        launch_pdl=pdl,
    )
    if splits > 1:
        _add_partials[cdiv(n, _SUM_BLOCK), m](
            partials, bias, out, width, activation, accumulate, splits, _SUM_BLOCK, launch_pdl=pdl
        )
    return out


def widen(weight: FourBit, out: Tensor) -> Tensor:
    """Write a matrix's weights to `out` [N, K]."""
    _widen_weight[(cdiv(weight.n, _WIDEN_BLOCK[0]) * cdiv(weight.k, _WIDEN_BLOCK[1]),)](
        *(*weight[:3], out, weight.n, *layout_of(weight), *_WIDEN_BLOCK),
        launch_pdl=card_of(out.device).supports_pdl,
    )
    return out


def by_cublas(inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Widen the weight into a workspace, in slices if it is large, and multiply by that."""
    return through_workspace(
        inputs, weight.n, lambda first, out: widen(weight.rows(first, first + len(out)), out), bias, epilogue
    )
