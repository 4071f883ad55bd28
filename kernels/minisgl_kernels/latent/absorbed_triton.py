import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.attention.rows_triton import ROW_ARGUMENTS
from minisgl_kernels.attention.softmax_triton import NO_SCORE, find_kv_indices, start_softmax
from minisgl_kernels.card import card_of
from minisgl_kernels.latent.absorbed import MIN_SPLIT_TILES, KVSplits
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.latent.tiling import Tiling
from minisgl_kernels.pdl_triton import wait_for_inputs

_BLOCK_ROWS = tl.constexpr(256)


@triton.jit
def _tiles_and_lengths(
    lengths: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    num_rows: int,
    HEADS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    inside = rows < num_rows
    counts = tl.load(starts + rows + 1, inside, other=0) - tl.load(starts + rows, inside, other=0)
    return tl.cdiv(counts * HEADS, BLOCK_QUERIES), tl.load(lengths + rows, inside, other=0)


@triton.jit(do_not_specialize=("num_rows", *ROW_ARGUMENTS))
def _split_rows(
    lengths: tl.tensor,
    starts: tl.tensor,
    split_keys: tl.tensor,
    programs: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    COUNT: tl.constexpr,
    MIN_TILES: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    work = tl.zeros((), tl.int64)
    for first in range(0, num_rows, _BLOCK_ROWS):
        rows = first + tl.arange(0, _BLOCK_ROWS)
        tiles, length = _tiles_and_lengths(lengths, starts, rows, num_rows, HEADS, BLOCK_QUERIES)
        work += tl.sum(tiles.to(tl.int64) * length)
    size = (tl.maximum(work // (COUNT * BLOCK_KEYS) + 1, MIN_TILES) * BLOCK_KEYS).to(tl.int32)
    tl.store(split_keys, size)
    num_programs, num_partials = size * 0, size * 0
    for first in range(0, num_rows + 1, _BLOCK_ROWS):
        rows = first + tl.arange(0, _BLOCK_ROWS)
        tiles, length = _tiles_and_lengths(lengths, starts, rows, num_rows, HEADS, BLOCK_QUERIES)
        own = tiles * tl.cdiv(length, size)
        partial = tl.where(length > size, own, 0)
        tl.store(programs + rows, num_programs + tl.cumsum(own) - own, rows <= num_rows)
        tl.store(partials + rows, num_partials + tl.cumsum(partial) - partial, rows <= num_rows)
        num_programs, num_partials = num_programs + tl.sum(own), num_partials + tl.sum(partial)


def split_latent_rows(rows: PagedRows, heads: int, max_tokens: int, tiling: Tiling, count: int) -> KVSplits:
    num_rows = len(rows.lengths)
    tensors = [rows.lengths.new_empty(size) for size in (1, num_rows + 1, num_rows + 1)]
    _split_rows[(1,)](
        rows.lengths, rows.starts, *tensors, num_rows, count, MIN_SPLIT_TILES, heads, *tiling[:2]
    )
    return KVSplits(tiling, count, max_tokens, *tensors)


@triton.jit
def _find_row(edges: tl.tensor, num_rows: int, index: tl.tensor) -> tl.tensor:
    """Find the last row whose cumulative count in `edges` is at most `index`, by binary search."""
    row, above = index * 0, num_rows
    while above - row > 1:
        middle = (row + above) // 2
        reached = tl.load(edges + middle) <= index
        row, above = tl.where(reached, middle, row), tl.where(reached, above, middle)
    return row


@triton.jit(do_not_specialize=("num_rows", "num_tokens", *ROW_ARGUMENTS))
def _attend_absorbed(
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    lse: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    split_keys: tl.tensor,
    programs: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    num_tokens: int,
    table_width: int,
    SCALE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attend a tile of a row's (token, head) pairs to one split of its keys. A latent is key and value."""
    program = tl.program_id(0)
    if program >= tl.load(programs + num_rows):
        wait_for_inputs()
        return
    row = _find_row(programs, num_rows, program)
    start, length, size = tl.load(starts + row), tl.load(lengths + row), tl.load(split_keys)
    count, within = tl.load(starts + row + 1) - start, program - tl.load(programs + row)
    tiles = tl.cdiv(count * HEADS, BLOCK_QUERIES)
    first_pair, begin = within % tiles * BLOCK_QUERIES, within // tiles * size
    end = tl.minimum(length, length - count + (first_pair + BLOCK_QUERIES - 1) // HEADS + 1)
    end = tl.minimum(end, begin + size)
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_width

    pairs = first_pair + tl.arange(0, BLOCK_QUERIES)
    real, q_positions = pairs < count * HEADS, length - count + pairs // HEADS
    tokens, heads = (start + pairs // HEADS).to(tl.int64)[:, None], (pairs % HEADS)[:, None]
    dims = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    rotary_dims = tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :]
    vectors, inside = (heads * num_tokens + tokens) * RANK, real[:, None] & (dims < RANK)
    gain = tl.load(norm_weight + dims, dims < RANK, other=0.0).to(tl.float32)
    wait_for_inputs()
    q = tl.load(queries + vectors + dims, inside, other=0.0)
    q = (q * gain).to(q.dtype)
    at = rotary_queries + tokens * TOKEN_STRIDE + heads * HEAD_STRIDE + rotary_dims
    rotary_q = tl.load(at, real[:, None] & (rotary_dims < ROTARY), other=0.0)

    acc, best, total = start_softmax(q)
    for first in range(begin, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        # Past the end, reread the last key: the cache after it may hold anything, NaN included.
        kv_indices = find_kv_indices(pages, tl.minimum(positions, end - 1), PAGE_SIZE)[:, None]
        latent = tl.load(latents + kv_indices * RANK + dims, dims < RANK, other=0.0).to(q.dtype)
        rotary_k = tl.load(rotary_keys + kv_indices * ROTARY + rotary_dims, rotary_dims < ROTARY, other=0.0)
        scores = tl.dot(q, tl.trans(latent), input_precision="ieee")
        scores = tl.dot(rotary_q, tl.trans(rotary_k), scores, input_precision="ieee")
        scores = tl.where(positions[None, :] <= q_positions[:, None], scores * SCALE, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        acc = tl.dot(weights.to(q.dtype), latent, acc * decay[:, None], input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)
    acc *= (1 / total)[:, None]
    if length <= size:
        # Read again, so that it takes no registers during the loop.
        acc *= tl.load(norm_weight + dims, dims < RANK).to(tl.float32)
        tl.store(out + vectors + dims, acc, inside)
    else:
        places = (tl.load(partials + row) + within) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
        tl.store(sums + places[:, None] * RANK + dims, acc, inside)
        tl.store(lse + places, best + tl.log2(total), real)


@triton.jit(do_not_specialize=("num_rows", "num_tokens", *ROW_ARGUMENTS))
def _merge_absorbed(
    sums: tl.tensor,
    lse: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    split_keys: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    num_tokens: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Combine the partial results of one (token, head) by log-sum-exp, if its row has several splits."""
    token, head = tl.load(starts) + tl.program_id(0), tl.program_id(1)
    row = _find_row(starts, num_rows, token)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    num_splits = tl.cdiv(tl.load(lengths + row), tl.load(split_keys))
    place = tl.load(partials + row) * BLOCK_QUERIES + (token - start) * HEADS + head
    wait_for_inputs()
    if (token >= stop) | (num_splits < 2):
        return
    stride = tl.cdiv((stop - start) * HEADS, BLOCK_QUERIES) * BLOCK_QUERIES
    dims = tl.program_id(2) * BLOCK_DIMS + tl.arange(0, BLOCK_DIMS)
    acc, best = tl.zeros((BLOCK_DIMS,), tl.float32), tl.full((), NO_SCORE, tl.float32)
    total = tl.zeros((), tl.float32)
    for first in range(0, num_splits, BLOCK_SPLITS):
        splits = first + tl.arange(0, BLOCK_SPLITS)
        places, real = place + splits * stride, splits < num_splits
        scores = tl.load(lse + places, real, other=float("-inf"))
        parts = tl.load(sums + places[:, None] * RANK + dims, real[:, None] & (dims < RANK), other=0.0)
        new_best = tl.maximum(best, tl.max(scores))
        weights, decay = tl.exp2(scores - new_best), tl.exp2(best - new_best)
        acc = acc * decay + tl.sum(parts * weights[:, None], 0)
        best, total = new_best, total * decay + tl.sum(weights)
    gain = tl.load(norm_weight + dims, dims < RANK).to(tl.float32)
    tl.store(out + (head.to(tl.int64) * num_tokens + token) * RANK + dims, acc / total * gain, dims < RANK)


def absorbed_attention(
    queries: Tensor,
    rotary_queries: Tensor,
    cache: LatentCache,
    out: Tensor,
    rows: PagedRows,
    page_size: int,
    splits: KVSplits,
    scale: float,
) -> None:
    (heads, tokens, rank), num_rows, card = queries.shape, len(rows.lengths), card_of(queries.device)
    tiling, count, max_tokens = splits[:3]
    sums = queries.new_empty(2 * count * tiling.queries, rank, dtype=torch.float32)
    lse = sums.new_empty(len(sums))
    _attend_absorbed[(count + max_tokens * heads // tiling.queries + num_rows,)](
        *(queries, rotary_queries, *cache, out, sums, lse, *rows, *splits[3:], num_rows, tokens),
        *(rows.page_table.stride(0), scale * math.log2(math.e), *rotary_queries.stride()[:2], page_size),
        *(heads, rank, rotary_queries.shape[2], tiling.queries, tiling.keys),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=card.supports_pdl,
    )
    # Few queries may each have hundreds of splits, so several programs share one.
    block_splits, block_dims = (64, 64) if max_tokens * heads < 4 * card.multiprocessors else (16, 512)
    _merge_absorbed[(max_tokens, heads, triton.cdiv(rank, block_dims))](
        *(sums, lse, cache.norm_weight, out, rows.lengths, rows.starts, splits.split_keys, splits.partials),
        *(num_rows, tokens, heads, rank, tiling.queries, block_splits, block_dims),
        launch_pdl=card.supports_pdl,
    )
