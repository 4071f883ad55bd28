"""For each slice: gather its latents, expand them in one GEMM, and go on with the online softmax."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.rows_triton import ROW_ARGUMENTS
from minisgl_kernels.attention.softmax_triton import NO_SCORE, find_kv_indices, find_tile
from minisgl_kernels.card import card_of
from minisgl_kernels.latent.expanded import ContextSlice
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.latent.tiling import expanded_tiling

_GATHERED_KEYS = 8  # by one program
_SLICE_ARGUMENTS = ("offsets", "first", "size", *ROW_ARGUMENTS)


@triton.jit
def _dims(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, max(16, triton.next_power_of_2(SIZE)))[None, :]


@triton.jit
def _load(vectors: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Load SIZE numbers from each of a column of addresses, padded with zeros for the tensor cores."""
    return tl.load(vectors + _dims(SIZE), _dims(SIZE) < SIZE, other=0.0)


@triton.jit(do_not_specialize=_SLICE_ARGUMENTS)
def _gather_latents(
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    norm_weight: tl.tensor,
    out_latents: tl.tensor,
    out_rotary_keys: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    first: int,
    size: int,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Copy a block of one row's keys out of its pages, and apply the norm's weight."""
    row = tl.program_id(1)
    shift = tl.load(offsets + row) - first  # from a position to a place in the slice
    begin = tl.maximum(-shift, 0) + tl.program_id(0) * BLOCK_KEYS
    end = tl.minimum(size - shift, tl.load(lengths + row))
    if begin >= end:
        return
    positions = tl.minimum(begin + tl.arange(0, BLOCK_KEYS), end - 1)
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_width
    kv_indices, places = find_kv_indices(pages, positions, PAGE_SIZE)[:, None], (positions + shift)[:, None]
    gain = _load(norm_weight, RANK).to(tl.float32)
    latent = _load(latents + kv_indices * RANK, RANK).to(tl.float32) * gain
    tl.store(out_latents + places * RANK + _dims(RANK), latent, _dims(RANK) < RANK)
    rotary_key = _load(rotary_keys + kv_indices * ROTARY, ROTARY)
    tl.store(out_rotary_keys + places * ROTARY + _dims(ROTARY), rotary_key, _dims(ROTARY) < ROTARY)


@triton.jit
def _attend_to_keys(
    q: tl.tuple,
    q_places: tl.tensor,
    softmax: tl.tuple,
    expanded: tl.tensor,
    rotary_keys: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    FRONT: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Update the online softmax with the slice's keys from `begin` up to `end`, in base 2."""
    acc, best, total = softmax
    for first in range(begin, end, BLOCK_KEYS):
        places = first + tl.arange(0, BLOCK_KEYS)
        read = (tl.minimum(places, end - 1) if MASKED else places)[:, None]
        keys = expanded + read * STRIDE
        scores = tl.dot(q[0], tl.trans(_load(keys, FRONT)), input_precision="ieee")
        if FRONT < NOPE:
            scores = tl.dot(q[1], tl.trans(_load(keys + FRONT, NOPE - FRONT)), scores, input_precision="ieee")
        rotary_k = _load(rotary_keys + read * ROTARY, ROTARY)
        scores = tl.dot(q[2], tl.trans(rotary_k), scores, input_precision="ieee")
        if MASKED:
            scores = tl.where(places[None, :] <= q_places[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_best[:, None]), tl.exp2(best - new_best)
        values = _load(keys + NOPE, VALUE)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1)
    return acc, best, total


@triton.jit(do_not_specialize=("num_rows", *_SLICE_ARGUMENTS))
def _attend_expanded(
    queries: tl.tensor,
    expanded: tl.tensor,
    rotary_keys: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    lse: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    first: int,
    size: int,
    num_rows: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    FRONT: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Flash attention for one head of a tile of a row's tokens. `sums` and `lse` carry it between slices.

    Of a key's NOPE dimensions that don't rotate, FRONT are a power of two, so that 192 need no padding.
    """
    head = tl.program_id(1)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles have most keys, so start first
    row, start, count, first_token = find_tile(starts, num_rows, tile, 1, BLOCK_QUERIES)
    length, shift = tl.load(lengths + row), tl.load(offsets + row) - first
    # From here on, keys are counted from the slice's start.
    origin = shift + length - count
    begin, last_seen = tl.maximum(shift, 0), origin + tl.minimum(first_token + BLOCK_QUERIES, count) - 1
    if (first_token >= count) | (length == 0) | (last_seen < 0):
        return
    tokens = first_token + tl.arange(0, BLOCK_QUERIES)
    real, resumes = tokens < count, tokens < tl.where(shift < 0, count, 0)
    tokens = tl.minimum(tokens, count - 1)
    vectors = (start + tokens).to(tl.int64) * HEADS + head
    at = queries + vectors[:, None] * (NOPE + ROTARY)
    front = _load(at, FRONT)
    q = front, _load(at + FRONT, NOPE - FRONT) if FRONT < NOPE else front, _load(at + NOPE, ROTARY)

    outputs = vectors[:, None] * VALUE + _dims(VALUE)
    acc = tl.load(sums + outputs, resumes[:, None] & (_dims(VALUE) < VALUE), other=0.0)
    softmax = acc, tl.load(lse + vectors, resumes, other=NO_SCORE), resumes.to(tl.float32)
    end, q_places = tl.minimum(last_seen + 1, size), tl.minimum(origin + tokens, size - 1)
    # Every query of the tile sees the keys up to here, so they need no mask.
    middle = begin + tl.maximum(tl.minimum(origin + first_token, end) - begin, 0) // BLOCK_KEYS * BLOCK_KEYS
    STRIDE: tl.constexpr = HEADS * (NOPE + VALUE)
    expanded += head * (NOPE + VALUE)
    softmax = _attend_to_keys(
        q, q_places, softmax, expanded, rotary_keys, begin, middle,
        SCALE, STRIDE, FRONT, NOPE, ROTARY, VALUE, BLOCK_KEYS, False,
    )  # fmt: skip
    acc, best, total = _attend_to_keys(
        q, q_places, softmax, expanded, rotary_keys, middle, end,
        SCALE, STRIDE, FRONT, NOPE, ROTARY, VALUE, BLOCK_KEYS, True,
    )  # fmt: skip
    acc *= (1 / total)[:, None]
    inside = real[:, None] & (_dims(VALUE) < VALUE)
    if last_seen < size:
        tl.store(out + outputs, acc, inside)
    else:
        tl.debug_barrier()  # several threads may load the same element, and must do so before a store
        tl.store(sums + outputs, acc, inside)
        tl.store(lse + vectors, best + tl.log2(total), real)


def expanded_attention(
    queries: Tensor,
    cache: LatentCache,
    kv_up: Tensor,
    out: Tensor,
    slices: list[ContextSlice],
    page_size: int,
    scale: float,
) -> None:
    (tokens, heads, value_dim), rank, rotary = out.shape, kv_up.shape[1], cache.rotary_keys.shape[1]
    nope = queries.shape[2] - rotary
    front = 1 << nope.bit_length() - 1 if nope > 16 else nope
    tiling = expanded_tiling(value_dim, queries.element_size(), card_of(queries.device))
    sums = torch.empty_like(out, dtype=torch.float32)
    lse = sums.new_empty(tokens, heads)
    # A power of two of keys, so that the allocator doesn't keep a block for each length of context.
    room = triton.next_power_of_2(slices[0].size)
    latents, rotary_keys, expanded = (queries.new_empty(room, width) for width in (rank, rotary, len(kv_up)))
    for (table, slots, lengths, starts), offsets, first, size, num_tokens in slices:
        _gather_latents[(triton.cdiv(size, _GATHERED_KEYS), len(slots))](
            *(*cache, latents, rotary_keys, table, slots, lengths, offsets, first, size, table.stride(0)),
            *(page_size, rank, rotary, _GATHERED_KEYS),
        )
        torch.mm(latents[:size], kv_up.T, out=expanded[:size])
        _attend_expanded[(num_tokens // tiling.queries + len(slots), heads)](
            *(queries, expanded, rotary_keys, out, sums, lse, lengths, starts, offsets, first, size),
            *(len(slots), scale * math.log2(math.e), heads, front, nope, rotary, value_dim, *tiling[:2]),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
