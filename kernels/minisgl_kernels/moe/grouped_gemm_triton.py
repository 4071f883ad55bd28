"""A grouped GEMM in the inputs' type. Quantised weights are widened to it, in registers only."""

import math

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.activation_triton import activate
from minisgl_kernels.gemm.fp8.widen_triton import widen_fp8
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.moe.experts import values_of
from minisgl_kernels.moe.experts_tiling import GroupedTiling
from minisgl_kernels.moe.grouping_triton import Groups, find_pairs
from minisgl_kernels.moe.weight_tiles_triton import load_scales, load_tile, stack_arguments
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    offs_n: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add one block along K, from `first` on, to `acc`."""
    tile = widen_fp8(tl.trans(load_tile(matrices, offs_n, first, K, BLOCK_K)), x.dtype)
    if GROUP_K is None:
        acc = tl.dot(x, tile, acc, input_precision="ieee")
    else:
        scale = load_scales(scales, offs_n, first // GROUP_K, K, GROUP_N, GROUP_K)
        acc += tl.dot(x, tile, input_precision="ieee") * scale[None, :]
    return acc


@triton.jit(do_not_specialize=("num_tokens",))
def _grouped_gemm(
    inputs: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program computes a block of outputs for a block of one expert's pairs."""
    tile, column_block = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    wait_for_inputs()
    expert, pairs, real = find_pairs(tile, members, counts, num_tokens, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    columns, offs_k = column_block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    inputs += (pairs // PAIRS_PER_INPUT * K)[:, None] + offs_k[None, :]
    offs_n = expert * (2 if ACTIVATION is not None else 1) * N + columns % N
    acc, up = tl.zeros((BLOCK_PAIRS, BLOCK_N), tl.float32), tl.zeros((BLOCK_PAIRS, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        inside = (offs_k < K - first) | (K % BLOCK_K == 0)
        x = tl.load(inputs + first, real[:, None] & inside[None, :], other=0.0)
        acc = _accumulate(acc, x, matrices, scales, offs_n, first, K, GROUP_N, GROUP_K, BLOCK_K)
        if ACTIVATION is not None:
            up = _accumulate(up, x, matrices, scales, offs_n + N, first, K, GROUP_N, GROUP_K, BLOCK_K)
    if scales is not None and GROUP_K is None:
        acc *= tl.load(scales + offs_n)[None, :]
        if ACTIVATION is not None:
            up *= tl.load(scales + offs_n + N)[None, :]
    if bias is not None:
        acc += tl.load(bias + offs_n)[None, :]
        if ACTIVATION is not None:
            up += tl.load(bias + offs_n + N)[None, :]
    if ACTIVATION is not None:
        acc = activate(acc, up, ACTIVATION)
    tl.store(out + pairs[:, None] * N + columns[None, :], acc, real[:, None] & (columns < N)[None, :])


def grouped_gemm(
    inputs: Tensor,
    stack: Tensor | Quantised,
    bias: Tensor | None,
    groups: Groups,
    activation: Activation | None,
    tiling: GroupedTiling,
) -> Tensor:
    """Multiply each pair's input by its expert's matrix. `inputs` has a row for each token, or each pair."""
    halves = 2 if activation else 1
    n, block_n = values_of(stack).shape[1] // halves, tiling.block_n // halves
    block_k = tiling.block_k * 2 // inputs.element_size()
    if isinstance(stack, Quantised) and not stack.by_channel:
        block_k = math.gcd(block_k, stack.group_k)
    out = inputs.new_empty(groups.pairs, n)
    _grouped_gemm[(groups.most_tiles(tiling.block_pairs) * cdiv(n, block_n),)](
        *(inputs, *stack_arguments(stack), bias, out, *groups[:4], groups.pairs // len(inputs), activation),
        *(n, inputs.shape[1], tiling.block_pairs, block_n, block_k),
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        num_stages=tiling.stages,
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return out
