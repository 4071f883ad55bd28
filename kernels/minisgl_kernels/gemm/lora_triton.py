"""The twin of lora.py. A is a few long rows, so its GEMM splits K, and that of B adds the splits up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.gemm.lora import SPLIT_BYTES, TILE_TOKENS
from minisgl_kernels.pdl_triton import launch_next, wait_for_inputs

_BLOCK_RANK, _MAX_EXPAND_RANK, _BLOCK_N = 16, 64, 256
_FEW_ROWS = 64  # up to here the kernels are bound by latency


@triton.jit
def _shrink(
    inputs: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """With OVERLAPS it runs beside the layer's own GEMM, which has waited for the same inputs."""
    if OVERLAPS:
        launch_next()
    else:
        wait_for_inputs()
    tile, split, rows = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TOKENS)
    adapter = tl.load(tiles + tile * (1 + TOKENS)).to(tl.int64)
    if adapter >= 0:
        tokens = tl.load(tiles + tile * (1 + TOKENS) + 1 + rows).to(tl.int64)[:, None]
        ranks = (tl.program_id(2) * BLOCK_RANK + tl.arange(0, BLOCK_RANK))[None, :]
        k = split * SPLIT_K + tl.arange(0, SPLIT_K)
        w = tl.load(a + (adapter * RANK + ranks) * K + k[:, None], (ranks < RANK) & (k[:, None] < K), 0.0)
        real = (tokens >= 0) & (k[None, :] < K)
        x = tl.load(inputs + tokens * STRIDE + k[None, :], real, 0.0, cache_modifier=".cg")
        total = tl.dot(x, w, input_precision="ieee")
        places = ((tile * tl.num_programs(1) + split) * TOKENS + rows[:, None]) * RANK + ranks
        wait_for_inputs()
        tl.store(partials + places, total, (tokens >= 0) & (ranks < RANK))
    else:
        wait_for_inputs()


@triton.jit
def _expand(
    partials: tl.tensor,
    b: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    tile, rows = tl.program_id(0).to(tl.int64), tl.arange(0, TOKENS)
    adapter = tl.load(tiles + tile * (1 + TOKENS)).to(tl.int64)
    if adapter >= 0:
        tokens = tl.load(tiles + tile * (1 + TOKENS) + 1 + rows).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        places, inside = out + tokens * STRIDE + columns, (tokens >= 0) & (columns < N)
        ranks, factors = tl.arange(0, BLOCK_RANK), b + (adapter * N + columns) * RANK
        w = tl.load(factors + ranks[:, None], (columns < N) & (ranks[:, None] < RANK), 0.0)
        wait_for_inputs()
        total = tl.load(places, inside, 0.0).to(tl.float32)
        for first in range(0, RANK, BLOCK_RANK):
            low_rank, own = tl.zeros((TOKENS, BLOCK_RANK), tl.float32), first + ranks
            for split in tl.static_range(SPLITS):
                at = ((tile * SPLITS + split) * TOKENS + rows[:, None]) * RANK + own[None, :]
                low_rank += tl.load(partials + at, (tokens >= 0) & (own[None, :] < RANK), 0.0)
            total = tl.dot(low_rank.to(w.dtype), w, total, input_precision="ieee")
            if RANK > BLOCK_RANK:
                following = own[:, None] + BLOCK_RANK
                w = tl.load(factors + following, (columns < N) & (following < RANK), 0.0)
        tl.store(places, total, inside)
    else:
        wait_for_inputs()


def add_lora(inputs: Tensor, a: Tensor, b: Tensor, tiles: Tensor, out: Tensor) -> None:
    """Call it straight after the GEMM that has read `inputs` and written `out`."""
    (adapters, rank, k), n, split_k = a.shape, b.shape[1], SPLIT_BYTES // inputs.itemsize
    count, splits = min(len(inputs), len(inputs) // TILE_TOKENS + adapters), cdiv(k, split_k)
    partials = inputs.new_empty(count, splits, TILE_TOKENS, rank, dtype=torch.float32)
    pdl = card_of(inputs.device).supports_pdl
    _shrink[(count, splits, cdiv(rank, _BLOCK_RANK))](
        *(inputs, a, tiles, partials, inputs.stride(0), k, rank, TILE_TOKENS, split_k, _BLOCK_RANK),
        OVERLAPS=len(inputs) <= _FEW_ROWS,
        launch_pdl=pdl,
    )
    block_rank = min(_MAX_EXPAND_RANK, max(_BLOCK_RANK, 1 << (rank - 1).bit_length()))
    block_n = _BLOCK_N // 2 if len(inputs) <= _FEW_ROWS and n <= 8192 else _BLOCK_N
    _expand[(count, cdiv(n, block_n))](
        *(partials, b, tiles, out, out.stride(0), n, rank, TILE_TOKENS, splits, block_n, block_rank),
        num_stages=1,
        launch_pdl=pdl,
    )


invariant_add_lora = add_lora  # its tiles and splits don't depend on the batch
