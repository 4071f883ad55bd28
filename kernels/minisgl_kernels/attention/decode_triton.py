"""Split-KV decode attention, with cascade attention for shared prefixes.

Each program attends to some of a row's keys, and writes a partial result: the normalised output in
`partials`, [num_partials, heads, head_dim], and its base-2 log-sum-exp in `lse`, [num_partials, heads]. A
last kernel merges each row's partial results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention import decode
from minisgl_kernels.attention.decode import Schedule, SharedPrefixes
from minisgl_kernels.attention.decode_tiling import cascade_tiling, merge_tiling, split_tiling
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.attention.softmax_triton import (
    NO_SCORE,
    attend,
    attention_constants,
    find_kv_indices,
    find_tile,
    start_from_sinks,
    start_softmax,
)
from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.pdl_triton import prefetch, wait_for_inputs

_KEY_TILE = tl.constexpr(decode.KEY_TILE)


@triton.jit
def _count_tiles(
    lengths: tl.tensor, shared_lengths: tl.tensor, rows: tl.tensor, num_rows: int, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each of `rows`: its first key, and the number of key tiles from there to its end."""
    length = tl.load(lengths + rows, rows < num_rows, other=0)
    if shared_lengths is not None:
        first_key = tl.load(shared_lengths + rows, rows < num_rows, other=0)
    else:
        first_key = length * 0 if WINDOW is None else tl.maximum(length - WINDOW, 0)
    return first_key, tl.cdiv(length - first_key, _KEY_TILE)


@triton.jit(do_not_specialize=("lengths", "shared_lengths", "num_rows", "num_splits"))
def _schedule(
    lengths: tl.tensor,
    shared_lengths: tl.tensor,
    first_keys: tl.tensor,
    tile_starts: tl.tensor,
    first_rows: tl.tensor,
    num_rows: int,
    num_splits: int,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Build the `Schedule`. Program s finds the row in which split s begins.

    Every program computes `first_keys` and `tile_starts` on the way, and program 0 stores them.
    """
    split, total = tl.program_id(0), 0
    for first in range(0, num_rows, BLOCK):
        total += tl.sum(
            _count_tiles(lengths, shared_lengths, first + tl.arange(0, BLOCK), num_rows, WINDOW)[1]
        )
    before, row = 0, 0
    for first in range(0, num_rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        first_key, tiles = _count_tiles(lengths, shared_lengths, rows, num_rows, WINDOW)
        ends = before + tl.cumsum(tiles)
        row += tl.sum(((ends <= split * tl.cdiv(total, num_splits)) & (rows < num_rows)).to(tl.int32))
        before += tl.sum(tiles)
        if split == 0:
            tl.store(first_keys + rows, first_key, rows < num_rows)
            tl.store(tile_starts + rows, ends - tiles, rows < num_rows)
    tl.store(tile_starts + num_rows, total, split == 0)
    tl.store(first_rows + split, row)


def schedule_decode(
    lengths: Tensor, shared_lengths: Tensor | None, window: int | None, num_splits: int
) -> Schedule:
    num_rows = lengths.shape[0]
    schedule = Schedule(*(lengths.new_empty(size) for size in (num_rows, num_rows + 1, num_splits)))
    _schedule[(num_splits,)](
        lengths, shared_lengths, *schedule, num_rows, num_splits, window, 256, num_warps=1
    )
    return schedule


@triton.jit
def _store_partial(
    partials: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    softmax: tl.tuple,
    DIM: tl.constexpr,
) -> None:
    """Store an online softmax's normalised output and log-sum-exp as one partial result."""
    acc, best, total = softmax
    dims, total = tl.arange(0, acc.shape[1])[None, :], tl.maximum(total, 1e-30)  # a split may be empty
    tl.store(partials + heads[:, None] * DIM + dims, acc / total[:, None], real[:, None] & (dims < DIM))
    tl.store(lse + heads, best + tl.log2(total), real)


@triton.jit(do_not_specialize=("slots", "lengths", "num_rows"))
def _attend_to_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    first_keys: tl.tensor,
    tile_starts: tl.tensor,
    first_rows: tl.tensor,
    num_rows: int,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PREFETCH_KEYS: tl.constexpr,
    AFTER_CASCADE: tl.constexpr,
) -> None:
    """Attend to one split's keys for one KV head, row by row.

    Split s stores its partial result for row r at index s + r. That is unique, because a later split never
    has an earlier row.

    With AFTER_CASCADE, `_attend_to_prefix` has already waited for the queries, so this kernel does its PDL
    wait only at its end. The cascade kernel's arithmetic then overlaps this one's memory reads.
    """
    kv_head, split = tl.program_id(0), tl.program_id(1)
    total, row = tl.load(tile_starts + num_rows), tl.load(first_rows + split)
    tile = split * tl.cdiv(total, tl.num_programs(1))
    last_tile = tl.minimum(tile + tl.cdiv(total, tl.num_programs(1)), total)
    members, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    while tile < last_tile:
        next_tile = tl.minimum(tl.load(tile_starts + row + 1), last_tile)
        begin = tl.load(first_keys + row) + (tile - tl.load(tile_starts + row)) * _KEY_TILE
        end = tl.minimum(begin + (next_tile - tile) * _KEY_TILE, tl.load(lengths + row))
        pages = page_table + tl.load(slots + row).to(tl.int64) * table_width
        if PREFETCH_KEYS:
            kv_indices = find_kv_indices(
                pages, tl.minimum(begin + tl.arange(0, PREFETCH_KEYS), end - 1), PAGE_SIZE
            )
            cache_lines = tl.minimum(tl.arange(0, max(2, BLOCK_DIM // 64)) * 64, DIM - 1)
            at = kv_indices[:, None] * (KV_HEADS * DIM) + cache_lines[None, :]
            prefetch(keys + at)
            prefetch(values + at)
        if not AFTER_CASCADE:
            wait_for_inputs()
        heads = (row * KV_HEADS + kv_head) * GROUP + members
        q = tl.load(
            queries + heads[:, None] * DIM + dims, (members < GROUP)[:, None] & (dims < DIM), other=0.0
        )
        softmax = attend(
            q, members * 0 + end - 1, start_softmax(q), keys, values, pages, begin, end,
            None, PAGE_SIZE, KV_HEADS, DIM, SCALE, BLOCK_KEYS, True,
        )  # fmt: skip
        _store_partial(partials, lse, heads + split * KV_HEADS * GROUP, members < GROUP, softmax, DIM)
        tile, row = next_tile, row + 1
    wait_for_inputs()


@triton.jit(do_not_specialize=("slots", "shared_lengths", "members", "starts", "num_groups", "first_partial"))
def _attend_to_prefix(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    shared_lengths: tl.tensor,
    members: tl.tensor,
    starts: tl.tensor,
    num_groups: int,
    first_partial: int,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Cascade attention: a tile of one group's queries against one split of its prefix, for one KV head."""
    kv_head, split, prefix_splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    _, start, count, first_pair = find_tile(starts, num_groups, tl.program_id(2), GROUP, BLOCK_QUERIES)
    wait_for_inputs()
    if first_pair >= count * GROUP:
        return
    pairs, dims = first_pair + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    real = pairs < count * GROUP
    rows, heads = tl.load(members + start + pairs // GROUP, real, other=0), kv_head * GROUP + pairs % GROUP
    at = (rows * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    q = tl.load(queries + at, real[:, None] & (dims < DIM), other=0.0)

    leader = tl.load(members + start)
    length = tl.load(shared_lengths + leader)
    split_size = tl.cdiv(length, prefix_splits * _KEY_TILE) * _KEY_TILE
    softmax = attend(
        q, pairs, start_softmax(q), keys + kv_head * DIM, values + kv_head * DIM,
        page_table + tl.load(slots + leader).to(tl.int64) * table_width,
        split * split_size, tl.minimum((split + 1) * split_size, length),
        None, PAGE_SIZE, KV_HEADS, DIM, SCALE, BLOCK_KEYS, False,
    )  # fmt: skip
    heads += (first_partial + rows * prefix_splits + split) * KV_HEADS * GROUP
    _store_partial(partials, lse, heads, real, softmax, DIM)


@triton.jit(do_not_specialize=("num_splits", "prefix_splits"))
def _merge_partials(
    partials: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    first_keys: tl.tensor,
    tile_starts: tl.tensor,
    num_splits: int,
    prefix_splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
) -> None:
    """Combine one row's partial results, from its own splits and its prefix's, weighted by log-sum-exp."""
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    tiles_per_split = tl.maximum(tl.cdiv(tl.load(tile_starts + num_rows), num_splits), 1)
    first_tile, end_tile = tl.load(tile_starts + row), tl.load(tile_starts + row + 1)
    first_own = first_tile // tiles_per_split + row
    num_own = tl.cdiv(end_tile, tiles_per_split) + row - first_own
    first_shared = num_splits + num_rows + row * prefix_splits
    count = num_own + tl.where(tl.load(first_keys + row) > 0, prefix_splits, 0)
    wait_for_inputs()
    if first_tile == end_tile:
        return
    heads, dims = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)
    acc = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    best, total = tl.full((BLOCK_HEADS,), NO_SCORE, tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    if sinks is not None:  # only here, so that a sink counts once however the row was split
        best, total = start_from_sinks(sinks + heads, heads < HEADS)
    for first in range(0, count, BLOCK_PARTIALS):
        index = first + tl.arange(0, BLOCK_PARTIALS)[None, :]
        at = (
            tl.where(index < num_own, first_own + index, first_shared + index - num_own) * HEADS
            + heads[:, None]
        )
        real = (index < count) & (heads < HEADS)[:, None]
        partial_lse = tl.load(lse + at, real, other=float("-inf"))
        partial = tl.load(partials + at[:, :, None] * DIM + dims, real[:, :, None] & (dims < DIM), other=0.0)
        new_best = tl.maximum(best, tl.max(partial_lse, 1))
        weights, decay = tl.exp2(partial_lse - new_best[:, None]), tl.exp2(best - new_best)
        acc = acc * decay[:, None] + tl.sum(partial * weights[:, :, None], 1)
        best, total = new_best, total * decay + tl.sum(weights, 1)
    inside = (heads < HEADS)[:, None] & (dims < DIM)
    tl.store(
        out + (row * HEADS + heads)[:, None] * DIM + dims, acc / tl.maximum(total, 1e-30)[:, None], inside
    )


def decode_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rows: PagedRows,
    window: int | None,
    schedule: Schedule,
    shared: SharedPrefixes | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    constants, card = attention_constants(queries, keys, scale), card_of(queries.device)
    (_, heads, dim), kv_heads, group = queries.shape, constants["KV_HEADS"], constants["GROUP"]
    num_rows, num_splits = rows.slots.shape[0], schedule.first_rows.shape[0]
    block_queries, block_keys, warps, stages = cascade_tiling(dim, queries.element_size(), card)
    full_tiles = cdiv(num_rows * group, block_queries)
    prefix_splits = max(4, min(16, card.multiprocessors // (full_tiles * kv_heads))) if shared else 0

    partials = queries.new_empty(num_splits + num_rows * (1 + prefix_splits), heads, dim, dtype=torch.float32)
    lse = partials.new_empty(partials.shape[:2])
    tensors, table_width = (queries, keys, values, partials, lse, *rows[:2]), rows.page_table.stride(0)
    if shared:
        num_groups = shared.starts.shape[0] - 1
        _attend_to_prefix[(kv_heads, prefix_splits, full_tiles + num_groups)](
            *(*tensors, *shared, num_groups, num_splits + num_rows, table_width),
            **constants,
            BLOCK_QUERIES=block_queries,
            BLOCK_KEYS=block_keys,
            num_warps=warps,
            num_stages=stages,
            launch_pdl=card.supports_pdl,
        )
    tiling = split_tiling(num_rows * kv_heads, dim, keys.element_size())
    _attend_to_split[(kv_heads, num_splits)](
        *(*tensors, rows.lengths, *schedule, num_rows, table_width),
        **constants,
        BLOCK_QUERIES=max(16, 1 << (group - 1).bit_length()),
        BLOCK_KEYS=tiling.keys,
        PREFETCH_KEYS=tiling.prefetch_keys,
        AFTER_CASCADE=shared is not None,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=card.supports_pdl and (tiling.pdl or shared is not None),
    )
    block_heads, block_partials, warps = merge_tiling(num_rows, dim)
    _merge_partials[(num_rows, cdiv(heads, block_heads))](
        *(partials, lse, out, sinks, *schedule[:2], num_splits, prefix_splits),
        *(heads, dim, constants["BLOCK_DIM"], block_heads, block_partials),
        num_warps=warps,
        num_stages=1,
        launch_pdl=card.supports_pdl,
    )
