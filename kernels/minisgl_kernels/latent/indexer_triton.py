"""Top-k without a sort: score every earlier key, bisect for the k-th score, list the keys that reach it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.attention.softmax_triton import find_kv_indices
from minisgl_kernels.card import card_of
from minisgl_kernels.float_order_triton import as_ordered_ints
from minisgl_kernels.latent.indexer import SCRATCH_SCORES

_BLOCK_KEYS = 64


@triton.jit(do_not_specialize=("first_token", "longest"))
def _score_keys(
    queries: tl.tensor,
    head_weights: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    first_token: int,
    longest: int,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    TOP: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Score one token's keys, as order-preserving int32. Skipped if it has so few that all are kept."""
    token = first_token + tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    if length <= TOP:
        return
    heads = tl.arange(0, max(16, triton.next_power_of_2(HEADS)))[None, :]
    dims = tl.arange(0, max(16, triton.next_power_of_2(SIZE)))
    inside = (heads < HEADS) & (dims < SIZE)[:, None]
    q = tl.load(queries + (token * HEADS + heads) * SIZE + dims[:, None], inside, other=0.0)
    weights = tl.load(head_weights + token * HEADS + heads, heads < HEADS, other=0.0).to(tl.float32)
    pages = page_table + tl.load(slots + token).to(tl.int64) * table_width
    for first in range(tl.program_id(1) * BLOCK_KEYS, length, tl.num_programs(1) * BLOCK_KEYS):
        places = first + tl.arange(0, BLOCK_KEYS)
        kv_indices = find_kv_indices(pages, tl.minimum(places, length - 1), PAGE_SIZE)
        k = tl.load(keys + kv_indices[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], other=0.0)
        score = tl.sum(tl.maximum(tl.dot(k.to(q.dtype), q, input_precision="ieee"), 0.0) * weights, 1)
        ordered = tl.where(score == 0, 0, as_ordered_ints(score))  # zero's two signs must tie
        tl.store(scores + tl.program_id(0) * longest + places, ordered, places < length)


@triton.jit
def _count_from(scores: tl.tensor, length: tl.tensor, lowest: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Count the scores that are at least `lowest`."""
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        counts += ((tl.load(scores + places, places < length) >= lowest) & (places < length)).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=("first_token", "longest"))
def _list_best(
    scores: tl.tensor,
    chosen: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    first_token: int,
    longest: int,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the KV indices of one token's TOP best keys, in position order. Ties go to the earlier key."""
    token = first_token + tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    pages = page_table + tl.load(slots + token).to(tl.int64) * table_width
    scores += tl.program_id(0) * longest
    # Bisection: at least TOP scores reach `low`, and `num_above`, fewer than that, reach `high`.
    low, high = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    num_above, num_reaching = length * 0, length
    while (high - low > 1) & (num_reaching > TOP):
        middle = (low + high) >> 1
        count = _count_from(scores, length, middle.to(tl.int32), BLOCK)
        enough = count >= TOP
        low, num_reaching = tl.where(enough, middle, low), tl.where(enough, count, num_reaching)
        high, num_above = tl.where(enough, high, middle), tl.where(enough, num_above, count)
    num_listed, room_for_ties = 0, TOP - num_above
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        score = tl.load(scores + places, places < tl.where(length > TOP, length, 0), other=0)
        tied = ((score >= low) & (score < high) & (places < length)).to(tl.int32)
        kept = ((score >= high) & (places < length)) | ((tied > 0) & (tl.cumsum(tied) <= room_for_ties))
        kv_indices = find_kv_indices(pages, tl.minimum(places, length - 1), PAGE_SIZE)
        tl.store(chosen + token * TOP + num_listed + tl.cumsum(kept.to(tl.int32)) - 1, kv_indices, kept)
        num_listed, room_for_ties = num_listed + tl.sum(kept.to(tl.int32)), room_for_ties - tl.sum(tied)


def choose_keys(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    rows: PagedRows,
    positions: Tensor,
    top: int,
    longest: int,
) -> Tensor:
    (tokens, heads, size), card = queries.shape, card_of(queries.device)
    chosen = positions.new_empty(tokens, top)
    slots = rows.slots.repeat_interleave(rows.starts.diff(), output_size=tokens)
    step = min(tokens, max(1, SCRATCH_SCORES // longest))
    # Always the same size, so that the allocator never holds two.
    scores = positions.new_empty(max(SCRATCH_SCORES, longest), dtype=torch.int32)
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        where = (
            rows.page_table,
            slots,
            positions,
            first,
            longest,
            rows.page_table.stride(0),
            keys.shape[1],
            top,
        )
        splits = triton.cdiv(4 * card.multiprocessors, count)
        _score_keys[(count, splits)](queries, head_weights, keys, scores, *where, heads, size, _BLOCK_KEYS)
        _list_best[(count,)](scores, chosen, *where, BLOCK=4096, num_warps=8)
    return chosen
