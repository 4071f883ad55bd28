"""The two GEMVs of `one_token_triton.py`, for 4-bit weights.

A thread takes 32 weights of each of its program's rows. Integers in groups of 64 or more are multiplied as
integers, as in a linear layer's GEMV, and all others are widened.
"""

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.four_bit.gemv_triton import gemv_takes, multiply_block, read_block, split_four
from minisgl_kernels.gemm.four_bit.linear import FourBit
from minisgl_kernels.gemm.four_bit.tiles_triton import CHUNK, apply_factors, layout_of, read_weights
from minisgl_kernels.gemm.linear_triton import store_tile, weight_rows
from minisgl_kernels.moe.experts_tiling import GemvTiling, threads_for
from minisgl_kernels.moe.one_token_triton import weighted_biases
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _read_rows(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    AS_INTEGERS: tl.constexpr,
    THREADS: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Read whole rows, each with THREADS threads: as codes and scales, or as widened weights."""
    if AS_INTEGERS:
        held = read_block(codes, table, rows, 0, K, GROUP, HAS_ZEROS, THREADS)
    else:
        held = (read_weights(codes, table, rows, 0, K, KIND, GROUP, HAS_ZEROS, THREADS * 32, dtype),)
    return held


@triton.jit
def read_vectors(
    vectors: tl.tensor, COUNT: tl.constexpr, K: tl.constexpr, THREADS: tl.constexpr, FIRST: tl.constexpr = 0
) -> tuple[tl.tensor, ...]:
    """Read [COUNT, K] numbers from column FIRST on, as the codes lie: for each nibble, [1, threads, 8]."""
    at = tl.arange(0, triton.next_power_of_2(COUNT) * THREADS * 8)[None, :]
    vector, words = at // (THREADS * 8), at % (THREADS * 8)
    chunk = words // 16 * CHUNK
    if FIRST:
        chunk += FIRST
    offsets = tl.max_contiguous(tl.multiple_of(vector * K + chunk + words % 16, (1, 8)), (1, 8))
    planes = ()
    for plane in tl.static_range(4):
        inside = tl.max_constancy((vector < COUNT) & (chunk + 16 * plane < K), (1, 8))
        numbers = tl.load(vectors + offsets + 16 * plane, inside, other=0.0)
        planes += (tl.reshape(numbers, (1, at.shape[1] // 8, 8)).to(tl.float32),)  # type: ignore[assignment]
    return planes


@triton.jit
def _multiply(
    held: tl.tuple,
    x: tl.tuple,
    HAS_ZEROS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    scale_dtype: tl.constexpr,
) -> tl.tensor:
    """Return each thread's sums [OUTPUTS, all threads]. An output has a row for each vector of `x`."""
    THREADS: tl.constexpr = x[0].shape[1]
    if len(held) == 2:
        words, scale = tl.reshape(held[0], (OUTPUTS, THREADS * 4)), tl.reshape(held[1], (OUTPUTS, THREADS))
        sums = multiply_block(words, scale, x, HAS_ZEROS, scale_dtype)
    else:
        by_thread = tl.permute(tl.reshape(held[0], (OUTPUTS, THREADS // 2, 4, 16)), (0, 1, 3, 2))
        planes = split_four(tl.reshape(by_thread, (OUTPUTS, THREADS * 8, 4)))
        products = tl.zeros((OUTPUTS, THREADS, 8), tl.float32)
        for plane in tl.static_range(4):
            products += tl.reshape(planes[plane], products.shape).to(tl.float32) * x[plane]
        sums = tl.sum(products, 2)
    return sums


@triton.jit
def _four_bit_gate_up_gemv(
    hidden: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    codes: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    AS_INTEGERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program computes a few gated outputs of one chosen expert."""
    block, place = tl.program_id(0), tl.program_id(1)
    if norm is not None:
        gains = read_vectors(norm, 1, K, THREADS)
    wait_for_inputs()
    rows = tl.load(choices + place) * 2 * N + weight_rows(block, N, ACTIVATION, 2 * BLOCK_N)
    x = read_vectors(hidden, 1, K, THREADS)
    held = _read_rows(
        codes, table, rows, K, KIND, GROUP, HAS_ZEROS, AS_INTEGERS, THREADS, out.dtype.element_ty
    )
    if bias is not None:
        biases = tl.load(bias + rows)
    if norm is not None:
        squares = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]
        x = (x[0] * gains[0], x[1] * gains[1], x[2] * gains[2], x[3] * gains[3])
    sums = tl.sum(_multiply(held, x, HAS_ZEROS, 2 * BLOCK_N, table.dtype.element_ty), 1)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    sums = apply_factors(sums, factors, rows)
    if bias is not None:
        sums += biases
    store_tile(sums[None, :], None, out + place * N, block, True, N, ACTIVATION, False)


@triton.jit
def _four_bit_down_gemv(
    inputs: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    AS_INTEGERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program computes a few outputs, summed over the chosen experts. Each expert has its own threads."""
    PLACES: tl.constexpr = triton.next_power_of_2(PER_TOKEN)
    columns, places = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, PLACES)[None, :]
    # As in `_down_gemv`, the routing and the residual are ready before the wait, but must be read past L1.
    experts = tl.load(choices + tl.minimum(places, PER_TOKEN - 1), cache_modifier=".cg")
    rows = experts * N + tl.minimum(columns, N - 1)[:, None]
    flat = tl.reshape(rows, (BLOCK_N * PLACES,))
    held = _read_rows(
        codes, table, flat, K, KIND, GROUP, HAS_ZEROS, AS_INTEGERS, THREADS, out.dtype.element_ty
    )
    shares = tl.load(weights + places, places < PER_TOKEN, other=0.0, cache_modifier=".cg")
    shares = apply_factors(tl.broadcast_to(shares, rows.shape), factors, rows)
    residual = tl.load(out + columns, columns < N, cache_modifier=".cg") if ACCUMULATE else 0.0
    if bias is not None:
        residual += weighted_biases(bias, choices, weights, columns, PER_TOKEN, N)
    wait_for_inputs()
    x = read_vectors(inputs, PER_TOKEN, K, THREADS)
    sums = _multiply(held, x, HAS_ZEROS, BLOCK_N, table.dtype.element_ty)
    sums = tl.reshape(tl.reshape(sums, (BLOCK_N, PLACES, THREADS)) * shares[:, :, None], sums.shape)
    tl.store(out + columns, residual + tl.sum(sums, 1), columns < N)


def four_bit_gate_up_gemv(
    hidden: Tensor,
    norm: Norm | None,
    stack: FourBit,
    bias: Tensor | None,
    choices: Tensor,
    activation: Activation,
    tiling: GemvTiling,
) -> Tensor:
    """`gate_up_gemv` for a 4-bit stack."""
    per_token, n = choices.shape[1], stack.n // 2
    out = hidden.new_empty(per_token, n)
    _four_bit_gate_up_gemv[(cdiv(n, tiling.block_n), per_token)](
        *(hidden, *(norm or (None, 0)), *stack[:3], bias, choices, out, activation, n),
        *(*layout_of(stack), gemv_takes(stack, hidden), tiling.block_n, threads_for(stack.k)),
        num_warps=tiling.warps,
        launch_pdl=card_of(hidden.device).supports_pdl,
    )
    return out


def four_bit_down_gemv(
    inputs: Tensor,
    stack: FourBit,
    bias: Tensor | None,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    accumulate: bool,
    tiling: GemvTiling,
) -> None:
    """`down_gemv` for a 4-bit stack."""
    _four_bit_down_gemv[(cdiv(stack.n, tiling.block_n),)](
        *(inputs, *stack[:3], bias, choices, weights, out, accumulate, len(inputs), stack.n),
        *(*layout_of(stack), gemv_takes(stack, inputs), tiling.block_n, threads_for(stack.k)),
        num_warps=tiling.warps,
        launch_pdl=card_of(out.device).supports_pdl,
    )
