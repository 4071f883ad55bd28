"""A grouped GEMM with 4-bit weights, which are widened to the inputs' type in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.gemm.four_bit.linear import FourBit
from minisgl_kernels.gemm.four_bit.tiles_triton import add_product, apply_factors, layout_of, read_weights
from minisgl_kernels.gemm.linear_triton import store_tile, weight_rows
from minisgl_kernels.moe.experts_tiling import FLOAT32_FOUR_BIT_TILING, GroupedTiling
from minisgl_kernels.moe.grouping_triton import Groups, find_pairs
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit(do_not_specialize=("num_tokens",))
def _four_bit_grouped_gemm(
    inputs: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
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
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program computes a block of outputs for a block of one expert's pairs.

    The GEMM is transposed, since only the tensor cores' first operand can stay in registers.
    """
    ROWS: tl.constexpr = 2 * N if ACTIVATION is not None else N
    tile, block = tl.program_id(0) // tl.cdiv(ROWS, BLOCK_N), tl.program_id(0) % tl.cdiv(ROWS, BLOCK_N)
    wait_for_inputs()
    expert, pairs, real = find_pairs(tile, members, counts, num_tokens, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    rows, offs_k = expert * ROWS + weight_rows(block, N, ACTIVATION, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    inputs += (pairs.to(tl.int32) // PAIRS_PER_INPUT).to(tl.int64)[:, None] * K + offs_k
    acc = tl.zeros((BLOCK_N, BLOCK_PAIRS), tl.float32)
    for step in tl.range(triton.cdiv(K, BLOCK_K), num_stages=STAGES):
        first = step * BLOCK_K
        inside = real[:, None] if K % BLOCK_K == 0 else real[:, None] & (offs_k < K - first)
        x = tl.load(inputs + first, inside, other=0.0)
        weights = read_weights(codes, table, rows, first, K, KIND, GROUP, HAS_ZEROS, BLOCK_K, x.dtype)
        acc = add_product(weights, tl.trans(x), acc)
    sums = apply_factors(tl.trans(acc), factors, rows[None, :])
    if bias is not None:
        bias += expert * ROWS
    store_tile(sums, bias, out + pairs[:, None] * N, block, real[:, None], N, ACTIVATION, False)


def four_bit_grouped_gemm(
    inputs: Tensor,
    stack: FourBit,
    bias: Tensor | None,
    groups: Groups,
    activation: Activation | None,
    tiling: GroupedTiling,
) -> Tensor:
    """`grouped_gemm` for a 4-bit stack."""
    tiling = FLOAT32_FOUR_BIT_TILING if inputs.dtype == torch.float32 else tiling
    out = inputs.new_empty(groups.pairs, stack.n // 2 if activation else stack.n)
    _four_bit_grouped_gemm[(groups.most_tiles(tiling.block_pairs) * cdiv(stack.n, tiling.block_n),)](
        *(inputs, *stack[:3], bias, out, *groups[:4], groups.pairs // len(inputs)),
        *(activation, out.shape[1], *layout_of(stack), *tiling[:4]),
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return out
