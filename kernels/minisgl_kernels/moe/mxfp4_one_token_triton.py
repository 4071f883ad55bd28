"""The two GEMVs of `one_token_triton.py` for MXFP4 weights, in integer arithmetic.

Twice an e2m1 is an integer from -12 to 12, which `prmt` looks up for four codes at once. The inputs are
rounded to 16-bit integers, as in `four_bit_gemv_triton.py`. One warp walks along a row, 1024 weights at a
time, so a K that is no power of two, such as 2880, leaves few threads idle.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.four_bit.gemv_triton import round_pairs, split_four
from minisgl_kernels.gemm.four_bit.linear import FourBit
from minisgl_kernels.gemm.four_bit.tiles_triton import CHUNK, prefetch_weights, read_row_parts, table_width
from minisgl_kernels.gemm.linear_triton import store_tile, weight_rows
from minisgl_kernels.moe.experts_tiling import threads_for
from minisgl_kernels.moe.four_bit_one_token_triton import read_vectors
from minisgl_kernels.moe.one_token_triton import weighted_biases
from minisgl_kernels.pdl_triton import wait_for_inputs

_OUTPUTS = 8  # of a program
_REGISTERS = 168  # for each thread, so that twelve warps fit a multiprocessor
_GROUP = tl.constexpr(32)


@triton.jit
def _doubled_if_positive(codes: tl.tensor, first_four: tl.tensor) -> tl.tensor:
    """Turn the four lowest nibbles into bytes: twice an e2m1's value, or 0 if its sign is set."""
    if cuda_capability_geq(8, 0):
        # A selector's top bit asks for the sign of the byte that it selects, and no byte here is negative.
        doubled = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0x0c080604, $1;", "=r,r,r", [codes, first_four], tl.int32, is_pure=True, pack=1
        )
    else:  # the interpreter runs no assembly
        doubled = tl.zeros_like(codes)
        for byte in tl.static_range(4):
            code = codes >> 4 * byte
            found = tl.where(code & 4 == 0, first_four, 0x0C080604) >> (code & 3) * 8 & 255
            doubled |= tl.where(code & 8 == 0, found, 0) << 8 * byte
    return doubled


@triton.jit
def _dp2(pair: tl.tensor, codes: tl.tensor, acc: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """Add to `acc` the dot product of two signed 16-bit numbers and a word's two low or high bytes."""
    if cuda_capability_geq(8, 0):
        HALF: tl.constexpr = "hi" if HIGH else "lo"
        acc = tl.inline_asm_elementwise(
            f"dp2a.{HALF}.s32.u32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [pair, codes, acc],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        codes >>= 16 if HIGH else 0
        acc += (pair << 16 >> 16) * (codes & 255) + (pair >> 16) * (codes >> 8 & 255)
    return acc


@triton.jit
def _read_block(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    block: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Read each thread's codes [rows, threads x 4], and the two scales of their chunk [rows, threads]."""
    CHUNKS: tl.constexpr = triton.cdiv(K, CHUNK)
    words = read_row_parts(codes.to(tl.pointer_type(tl.int32)), rows, block, CHUNKS * CHUNK // 8, THREADS * 4)
    chunks = tl.minimum((block * THREADS + tl.arange(0, THREADS)) // 2, CHUNKS - 1)
    at = rows[:, None] * (table_width(K, _GROUP, False) // 2) + chunks[None, :]
    # Loaded flat, the scales are spread over the threads as the codes are.
    scales = tl.load(table.to(tl.pointer_type(tl.int16)) + tl.reshape(at, (at.numel,)))
    return words, tl.reshape(scales, at.shape)


@triton.jit
def _multiply_block(words: tl.tensor, scales: tl.tensor, x: tl.tuple) -> tl.tensor:
    """Return each thread's sums [outputs, threads]. Planes 0 and 1 of `x` are one group, 2 and 3 another."""
    sizes = tl.abs(x[0])
    for plane in tl.static_range(1, 4):
        sizes = tl.maximum(sizes, tl.abs(x[plane]), tl.PropagateNan.ALL)
    # As an integer a NaN is the largest, so it reaches the result by way of the step.
    largest = tl.max(sizes.to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True) + 1e-30
    factor = (32760.0 / largest)[:, :, None]
    columns = split_four(tl.reshape(words, (scales.shape[0], scales.shape[1], 4)))
    pairs = round_pairs(x[0], x[1], factor), round_pairs(x[2], x[3], factor)
    # `dp2a` takes the weights unsigned, so each has 12 added, and the sums start at what undoes that.
    twelves, starts = tl.full(largest.shape, 0x0C0C0C0C, tl.int32), ()
    for group in tl.static_range(2):
        excess = tl.zeros_like(twelves)
        for word in tl.static_range(8):
            excess = _dp2(pairs[group][word], twelves, excess, False)
        starts += (tl.broadcast_to(-excess, scales.shape),)  # type: ignore[assignment]
    low, high = starts[0], starts[1]  # type: ignore[misc]
    # A shift that always gives 0 keeps this in a register. ptxas would set a constant anew for each lookup.
    first_four = largest.to(tl.int32, bitcast=True) >> 31 | 0x03020100
    for word in tl.static_range(8):
        codes = columns[word % 4] >> word // 4 * 16
        weights = (
            _doubled_if_positive(codes, first_four)
            - _doubled_if_positive(codes ^ 0x8888, first_four)
            + 0x0C0C0C0C
        )
        low, high = _dp2(pairs[0][word], weights, low, False), _dp2(pairs[1][word], weights, high, True)
    exponents = scales.to(tl.int32)
    sums = low.to(tl.float32) * ((exponents & 0xFF) << 23).to(tl.float32, bitcast=True)
    sums += high.to(tl.float32) * ((exponents & 0xFF00) << 15).to(tl.float32, bitcast=True)
    return sums * (largest * (0.5 / 32760.0))


@triton.jit
def _start_reading(
    codes: tl.tensor, table: tl.tensor, rows: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Read the rows' first block, and send the others to L2."""
    first = _read_block(codes, table, rows, 0, K, THREADS)
    if THREADS * 32 < K:
        prefetch_weights(codes, table, rows, THREADS * 32, K, _GROUP, False, K - THREADS * 32)
    return first


@triton.jit
def _multiply_rows(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    ahead: tl.tuple,
    vectors: tl.tensor,
    norm: tl.tensor,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply rows by [COUNT, K] vectors, of which neighbouring rows take one each, on their own threads.

    Returns each thread's sums [outputs, all threads] and, with a `norm`, its inputs' squares.
    """
    PLACES: tl.constexpr = triton.next_power_of_2(COUNT)
    BLOCKS: tl.constexpr = triton.cdiv(K, THREADS * 32)
    acc = tl.zeros((rows.shape[0] // PLACES, PLACES * THREADS), tl.float32)
    squares = tl.zeros((1, PLACES * THREADS), tl.float32)
    for block in tl.static_range(BLOCKS):
        words, scales = ahead
        x = read_vectors(vectors, COUNT, K, THREADS, block * THREADS * 32)
        if norm is not None:
            gains = read_vectors(norm, 1, K, THREADS, block * THREADS * 32)
        if block + 1 < BLOCKS:
            ahead = _read_block(codes, table, rows, block + 1, K, THREADS)
        if norm is not None:
            squares += tl.sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3], 2)
            x = (x[0] * gains[0], x[1] * gains[1], x[2] * gains[2], x[3] * gains[3])
        words = tl.reshape(words, (acc.shape[0], acc.shape[1] * 4))
        acc += _multiply_block(words, tl.reshape(scales, acc.shape), x)
    return acc, squares


@triton.jit
def _mxfp4_gate_up_gemv(
    hidden: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    codes: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program computes a few gated outputs of one chosen expert. BLOCK_N divides N."""
    block, place = tl.program_id(0), tl.program_id(1)
    wait_for_inputs()
    # Rows at constant distances need no addresses of their own.
    first = tl.load(choices + place).to(tl.int64) * 2 * N + block * BLOCK_N
    rows = weight_rows(0, N, ACTIVATION, 2 * BLOCK_N)
    codes += first * (triton.cdiv(K, CHUNK) * CHUNK // 4)
    table += first * table_width(K, _GROUP, False)
    ahead = _start_reading(codes, table, rows, K, THREADS)
    biases = tl.load(bias + first + rows) if bias is not None else 0.0
    acc, squares = _multiply_rows(codes, table, rows, ahead, hidden, norm, 1, K, THREADS)
    sums = tl.sum(acc, 1)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    store_tile((sums + biases)[None, :], None, out + place * N, block, True, N, ACTIVATION, False)


@triton.jit
def _mxfp4_down_gemv(
    inputs: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program computes a few outputs, summed over the chosen experts. BLOCK_N divides N."""
    PLACES: tl.constexpr = triton.next_power_of_2(PER_TOKEN)
    columns, places = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, PLACES)[None, :]
    # As in `_down_gemv`, the routing and the residual are ready before the wait, but must be read past L1.
    experts = tl.load(choices + tl.minimum(places, PER_TOKEN - 1), cache_modifier=".cg")
    rows = tl.reshape(experts * N + columns[:, None], (BLOCK_N * PLACES,))
    ahead = _start_reading(codes, table, rows, K, THREADS)
    shares = tl.load(weights + places, places < PER_TOKEN, other=0.0, cache_modifier=".cg")
    residual = tl.load(out + columns, cache_modifier=".cg") if ACCUMULATE else 0.0
    if bias is not None:
        residual += weighted_biases(bias, choices, weights, columns, PER_TOKEN, N)
    wait_for_inputs()
    acc, _ = _multiply_rows(codes, table, rows, ahead, inputs, None, PER_TOKEN, K, THREADS)
    acc = tl.reshape(tl.reshape(acc, (BLOCK_N, PLACES, THREADS)) * shares[:, :, None], acc.shape)
    tl.store(out + columns, residual + tl.sum(acc, 1))


def mxfp4_gate_up_gemv(
    hidden: Tensor,
    norm: Norm | None,
    stack: FourBit,
    bias: Tensor | None,
    choices: Tensor,
    activation: Activation,
) -> Tensor:
    """`gate_up_gemv` for an MXFP4 stack whose down projection is one too, so that N is whole groups."""
    per_token, n = choices.shape[1], stack.n // 2
    out = hidden.new_empty(per_token, n)
    _mxfp4_gate_up_gemv[(n // _OUTPUTS, per_token)](
        *(hidden, *(norm or (None, 0)), *stack[:2], bias, choices, out, activation),
        *(n, stack.k, _OUTPUTS, min(32, threads_for(stack.k))),
        num_warps=1,
        maxnreg=_REGISTERS,
        launch_pdl=card_of(hidden.device).supports_pdl,
    )
    return out


def mxfp4_down_gemv(
    inputs: Tensor,
    stack: FourBit,
    bias: Tensor | None,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    accumulate: bool,
) -> None:
    """`down_gemv` after `mxfp4_gate_up_gemv`."""
    per_token, threads = len(inputs), min(32, threads_for(stack.k))
    _mxfp4_down_gemv[(stack.n // _OUTPUTS,)](
        *(
            inputs,
            *stack[:2],
            bias,
            choices,
            weights,
            out,
            accumulate,
            per_token,
            stack.n,
            stack.k,
            _OUTPUTS,
            threads,
        ),
        num_warps=min(8, cdiv(triton.next_power_of_2(per_token) * threads, 32)),
        maxnreg=_REGISTERS,
        launch_pdl=card_of(out.device).supports_pdl,
    )
