"""One row times a matrix of 4-bit integers, in integer arithmetic.

A thread takes 32 weights of a group at a time. It rounds their inputs to 16-bit integers with a common step,
and `dp2a` then multiplies and adds two of them in one instruction, exactly, with no need to widen the codes.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit.linear import FourBit, Kind
from minisgl_kernels.gemm.four_bit.tiles_triton import CHUNK, prefetch_weights, read_row_parts, table_width
from minisgl_kernels.gemm.four_bit.tiling import GemvTiling
from minisgl_kernels.gemm.linear_triton import store_tile, weight_rows
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _dp4(first: tl.tensor, second: tl.tensor, codes: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Add to `acc` the dot product of two pairs of signed 16-bit numbers and four unsigned bytes."""
    if cuda_capability_geq(8, 0):
        acc = tl.inline_asm_elementwise(
            "{ .reg .s32 t; dp2a.lo.s32.u32 t, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, t; }",
            "=r,r,r,r,r",
            [first, second, codes, acc],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:  # the interpreter runs no assembly
        acc += (first << 16 >> 16) * (codes & 255) + (first >> 16) * (codes >> 8 & 255)
        acc += (second << 16 >> 16) * (codes >> 16 & 255) + (second >> 16) * (codes >> 24 & 255)
    return acc


@triton.jit
def split_four(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Split [rows, threads, 4] into four of [rows, threads]."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _read_planes(
    vector: tl.tensor, block: tl.constexpr, K: tl.constexpr, THREADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Read the numbers that go with each nibble of a block's words: four of [1, threads, 8]."""
    words = (block * THREADS * 8 + tl.arange(0, THREADS * 8))[None, :]
    at = tl.max_contiguous(tl.multiple_of(words // 16 * CHUNK + words % 16, (1, 8)), (1, 8))
    planes = ()
    for plane in tl.static_range(4):
        numbers = tl.load(vector + at + 16 * plane, words < K // 4, other=0.0)
        planes += (tl.reshape(numbers, (1, THREADS, 8)),)  # type: ignore[assignment]
    return planes


@triton.jit
def round_pairs(low: tl.tensor, high: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    """Round to 16 bits and pack in pairs: eight of [1, threads], first the even ones and then the odd."""
    # Adding 1.5 x 2^23 leaves the nearest integer in the low bits.
    low = (low * factor + 12582912.0).to(tl.int32, bitcast=True)
    high = (high * factor + 12582912.0).to(tl.int32, bitcast=True)
    even, odd = tl.split(tl.reshape(low & 0xFFFF | high << 16, (1, low.shape[1], 4, 2)))
    return split_four(even) + split_four(odd)


@triton.jit
def read_block(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    block: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Read each thread's codes [rows, threads x 4], and its scale [rows, threads] with any zero above it."""
    words = read_row_parts(codes.to(tl.pointer_type(tl.int32)), rows, block, K // 8, THREADS * 4)
    groups = tl.minimum((block * THREADS + tl.arange(0, THREADS)) // (GROUP // 32), K // GROUP - 1)
    if HAS_ZEROS:
        table = table.to(tl.pointer_type(tl.int32))
    at = rows[:, None] * table_width(K, GROUP, False) + groups[None, :]
    # Loaded flat, the scales are spread over the threads as the codes are.
    return words, tl.reshape(tl.load(table + tl.reshape(at, (at.numel,))), at.shape)


@triton.jit
def multiply_block(
    words: tl.tensor, scale: tl.tensor, x: tl.tuple, HAS_ZEROS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Return each thread's sums [rows, threads] of a `read_block` times four planes of float32 inputs."""
    THREADS: tl.constexpr = scale.shape[1]
    largest = tl.full((1, THREADS), 1e-30, tl.float32)
    for plane in tl.static_range(4):
        largest = tl.maximum(largest, tl.max(tl.abs(x[plane]), 2))
    factor = (32760.0 / largest)[:, :, None]
    low_pairs, high_pairs = round_pairs(x[0], x[2], factor), round_pairs(x[1], x[3], factor)
    columns = split_four(tl.reshape(words, (scale.shape[0], THREADS, 4)))
    low, high = tl.zeros(scale.shape, tl.int32), tl.zeros(scale.shape, tl.int32)
    total, ones = tl.zeros((1, THREADS), tl.int32), tl.full((1, THREADS), 0x01010101, tl.int32)
    for i in tl.static_range(4):
        low = _dp4(low_pairs[i], low_pairs[4 + i], columns[i] & 0x0F0F0F0F, low)
        high = _dp4(high_pairs[i], high_pairs[4 + i], columns[i] & ~0x0F0F0F0F, high)
        total = _dp4(low_pairs[i], low_pairs[4 + i], ones, total)
        total = _dp4(high_pairs[i], high_pairs[4 + i], ones, total)
    zero = 8.0
    if HAS_ZEROS:
        zero = (scale >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        scale = scale.to(tl.int16).to(dtype, bitcast=True)
    centred = (low + (high >> 4)).to(tl.float32) - zero * total.to(tl.float32)
    return centred * (scale.to(tl.float32) * (largest * (1 / 32760.0)))


@triton.jit
def _one_int4_row(
    inputs: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(K, THREADS * 32)
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if ACTIVATION is not None else BLOCK_N
    if N // OUTPUTS * OUTPUTS == N:  # rows at constant distances need no addresses of their own
        first, rows = tl.program_id(0).to(tl.int64) * OUTPUTS, weight_rows(0, N, ACTIVATION, BLOCK_N)
        codes += first * (K // 4)
        table += first * table_width(K, GROUP, HAS_ZEROS)
    else:
        rows = weight_rows(tl.program_id(0), N, ACTIVATION, BLOCK_N)
    ahead = read_block(codes, table, rows, 0, K, GROUP, HAS_ZEROS, THREADS)
    if BLOCKS > 1:
        prefetch_weights(codes, table, rows, THREADS * 32, K, GROUP, HAS_ZEROS, K - THREADS * 32)
    if norm is not None:
        gains = _read_planes(norm, 0, K, THREADS)
    wait_for_inputs()
    acc, squares = tl.zeros((BLOCK_N, THREADS), tl.float32), tl.zeros((1, THREADS), tl.float32)
    for block in tl.static_range(BLOCKS):
        words, scale = ahead
        planes = _read_planes(inputs, block, K, THREADS)
        if block + 1 < BLOCKS:
            ahead = read_block(codes, table, rows, block + 1, K, GROUP, HAS_ZEROS, THREADS)
        x = ()
        for plane in tl.static_range(4):
            wide = planes[plane].to(tl.float32)
            squares += tl.sum(wide * wide, 2)
            if norm is not None:
                wide *= gains[plane].to(tl.float32)
            x += (wide,)  # type: ignore[assignment]
        if norm is not None and block + 1 < BLOCKS:
            gains = _read_planes(norm, block + 1, K, THREADS)
        acc += multiply_block(words, scale, x, HAS_ZEROS, table.dtype.element_ty)
    sums = tl.sum(acc + 0.0 * squares, 1)  # rounding to integers would lose an input's NaN
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    store_tile(sums[None, :], bias, out, tl.program_id(0), True, N, ACTIVATION, ACCUMULATE)


def gemv_takes(weight: FourBit, inputs: Tensor) -> bool:
    """Say whether a thread's weights, which span a chunk, share a scale, and whether 16 bits suffice."""
    whole_chunks = weight.kind is Kind.INT4 and weight.group >= CHUNK.value
    return whole_chunks and weight.table.itemsize == inputs.itemsize == 2


def gemv(
    inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue, tiling: GemvTiling
) -> Tensor:
    norm, activation, out, accumulate = epilogue
    width = weight.n // 2 if activation else weight.n
    out = inputs.new_empty(1, width) if out is None else out
    _one_int4_row[(cdiv(weight.n, tiling.block_n),)](
        *(inputs, weight.codes, weight.table, bias, out, *(norm or (None, 0))),
        *(width, weight.k, weight.group, weight.has_zeros, activation, accumulate),
        *(tiling.block_n, 32 * tiling.warps),
        num_warps=tiling.warps,
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return out
