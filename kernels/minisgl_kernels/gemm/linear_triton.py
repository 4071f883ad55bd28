"""GEMMs of few rows, which reading the weight and launching kernels bound. With many, cuBLAS is faster."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation_triton import activate, activate_and_multiply
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.linear_tiling import Tiling, choose_tiling
from minisgl_kernels.pdl_triton import prefetch, wait_for_inputs

_GROUP_M = tl.constexpr(16)  # how many blocks along M are visited together


@triton.jit
def weight_rows(
    block: tl.tensor, N: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Index a block's rows of the weight. Gate and up rows alternate; past N, the last repeats."""
    offs_n = block * BLOCK_N + tl.arange(0, BLOCK_N)
    return (
        tl.minimum(offs_n, N - 1) if ACTIVATION is None else tl.minimum(offs_n // 2, N - 1) + offs_n % 2 * N
    )


@triton.jit
def find_blocks(num_rows: int, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Find this program's block along N and along M, in a grouped order that keeps both in the L2 cache."""
    row_blocks = tl.cdiv(num_rows, BLOCK_M)
    group_programs = tl.num_programs(0) // row_blocks * _GROUP_M
    first, place = tl.program_id(0) // group_programs * _GROUP_M, tl.program_id(0) % group_programs
    height = tl.minimum(row_blocks - first, _GROUP_M)
    return place // height, first + place % height


@triton.jit
def store_tile(
    acc: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    real_rows: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Add the bias to a tile of sums, apply the gate, and store it or add it to `out`."""
    if bias is not None:
        acc += tl.load(bias + weight_rows(block, N, ACTIVATION, acc.shape[1]))[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc = activate(gate, up, ACTIVATION)
    columns = block * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    inside = real_rows & (columns < N)
    if ACCUMULATE:
        acc += tl.load(out + columns, inside)
    tl.store(out + columns, acc, inside)


@triton.jit
def _one_row(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
) -> None:
    """A GEMV. Without tensor cores a program can take very few outputs, so there are enough for any card."""
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    weight += weight_rows(tl.program_id(0), N, ACTIVATION, BLOCK_N).to(tl.int64)[:, None] * K
    tile = tl.load(weight + offs_k, offs_k < K, other=0.0, eviction_policy="evict_first")
    if PREFETCH_K > BLOCK_K and K > BLOCK_K:
        prefetch(weight + tl.minimum(BLOCK_K + tl.arange(0, PREFETCH_K // 64)[None, :] * 64, K - 1))
    wait_for_inputs()
    acc, squares = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for first in tl.static_range(0, K, BLOCK_K):
        at, current = first + offs_k, tile
        if first + BLOCK_K < K:
            tile = tl.load(weight + at + BLOCK_K, at + BLOCK_K < K, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs + at, at < K, other=0.0).to(tl.float32)
        if norm is not None:
            squares += x * x
            x *= tl.load(norm + at, at < K, other=0.0).to(tl.float32)
        acc += current.to(tl.float32) * x
    sums = tl.sum(acc, 1)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    store_tile(sums[None, :], bias, out, tl.program_id(0), True, N, ACTIVATION, ACCUMULATE)


@triton.jit(do_not_specialize=("num_rows",))
def _few_rows(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    block, row_block = find_blocks(num_rows, BLOCK_M)
    rows = row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    weight += weight_rows(block, N, ACTIVATION, BLOCK_N).to(tl.int64)[None, :] * K
    if PREFETCH_K:
        prefetch(weight + tl.minimum(tl.arange(0, PREFETCH_K // 64)[:, None] * 64, K - 1))
    wait_for_inputs()
    if SPLIT_K == 1:
        offs_k, acc = tl.arange(0, BLOCK_K), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    else:
        # Split-K among the warps, which with few outputs would all wait on one chain of sums.
        offs_k = (
            tl.arange(0, SPLIT_K)[:, None] * (BLOCK_K // SPLIT_K) + tl.arange(0, BLOCK_K // SPLIT_K)[None, :]
        )
        acc = tl.zeros((SPLIT_K, BLOCK_M, BLOCK_N), tl.float32)
    across, down = tl.expand_dims(offs_k, -2), tl.expand_dims(offs_k, -1)
    for first in range(0, K, BLOCK_K):
        left = BLOCK_K if K % BLOCK_K == 0 else K - first
        x = tl.load(inputs + rows * K + first + across, (rows < num_rows) & (across < left), other=0.0)
        acc = tl.dot(x, tl.load(weight + first + down, down < left, other=0.0), acc, input_precision="ieee")
    sums = acc if SPLIT_K == 1 else tl.sum(acc, 0)
    store_tile(sums, bias, out + rows.to(tl.int64) * N, block, rows < num_rows, N, ACTIVATION, ACCUMULATE)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    m, (n, k), norm = inputs.shape[0], weight.shape, epilogue.norm
    tiling = choose_tiling(m, n, k, weight.element_size(), card_of(inputs.device))
    if norm and m > 1:
        inputs = rms_norm(inputs, *norm)  # or every program would repeat it for every row
    if tiling is None:
        return _by_cublas(inputs, weight, bias, epilogue)
    return launch(inputs, weight, bias, epilogue, tiling)


def launch(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, tiling: Tiling) -> Tensor:
    """Launch the kernel for a tiling. Only that of one row fuses the norm; the others need normed inputs."""
    m, (n, k), card = inputs.shape[0], weight.shape, card_of(inputs.device)
    norm, activation, out, accumulate = epilogue
    width = n // 2 if activation else n
    out = inputs.new_empty(m, width) if out is None else out
    grid = (cdiv(n, tiling.block_n) * cdiv(m, tiling.block_m),)
    tensors = (inputs, weight, bias, out)
    constants = (width, k, activation, accumulate, tiling.block_n, tiling.block_k, tiling.prefetch_k)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": card.supports_pdl}
    if tiling.block_m == 1:
        _one_row[grid](*tensors, *(norm or (None, 0)), *constants, **options)
    else:
        _few_rows[grid](*tensors, m, *constants, tiling.block_m, tiling.split_k, **options)
    return out


def _by_cublas(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Multiply inputs that are normed already."""
    _, activation, out, accumulate = epilogue
    if out is not None and bias is None and not activation:
        if accumulate:
            return out.addmm_(inputs, weight.T)
        if inputs.is_cuda and out.dtype != inputs.dtype:
            return torch.mm(inputs, weight.T, out_dtype=out.dtype, out=out)
    result = torch.nn.functional.linear(inputs, weight, bias)
    return epilogue.store(activate_and_multiply(result, activation) if activation else result)
