"""Paged flash attention. A tile's rows are query heads of one KV group, so that they share its reads."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.rows import PagedRows
from minisgl_kernels.rows_triton import ROW_ARGUMENTS

MAX_SPLITS = 32
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet makes no NaN


@triton.jit
def _attend(
    q: tl.tensor,
    q_positions: tl.tensor,
    acc: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CELL_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the keys from `begin` up to `end` into a running softmax, in base 2."""
    dims = tl.arange(0, q.shape[1])[None, :]
    for first in range(begin, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        # Past the end, the last cell is read again: the cells after it may hold anything, NaN included.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        cells = tl.load(pages + read // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + read % PAGE_SIZE
        at = cells[:, None] * CELL_STRIDE + dims
        k = tl.load(keys + at) if q.shape[1] == DIM else tl.load(keys + at, dims < DIM, other=0.0)
        v = tl.load(values + at) if q.shape[1] == DIM else tl.load(values + at, dims < DIM, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            visible = positions[None, :] <= q_positions[:, None]
            if WINDOW is not None:
                visible &= positions[None, :] > q_positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        best = new_best
    return acc, best, total


@triton.jit(do_not_specialize=("num_rows", *ROW_ARGUMENTS))
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    num_rows: int,
    table_width: int,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # A prompt's last tiles have the most keys to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS

    # Row r owns the tiles from starts[r] * GROUP // BLOCK_QUERIES + r on, which leaves it enough.
    row, above = tile * 0, num_rows
    while above - row > 1:
        middle = (row + above) // 2
        reached = tl.load(starts + middle) * GROUP // BLOCK_QUERIES + middle <= tile
        row, above = tl.where(reached, middle, row), tl.where(reached, above, middle)
    start = tl.load(starts + row)
    count = tl.load(starts + row + 1) - start
    first_pair = (tile - start * GROUP // BLOCK_QUERIES - row) * BLOCK_QUERIES
    if first_pair < 0 or first_pair >= count * GROUP:
        return

    pairs = first_pair + tl.arange(0, BLOCK_QUERIES)  # (token, head) pairs, token first
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = ((start + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    inside = (pairs < count * GROUP)[:, None] & (dims < DIM)
    q = tl.load(queries + heads[:, None] * DIM + dims, inside, other=0.0)

    length = tl.load(lengths + row)
    q_positions = length - count + pairs // GROUP
    first_position = length - count + first_pair // GROUP
    end = tl.minimum(length, length - count + (first_pair + BLOCK_QUERIES - 1) // GROUP + 1)
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_width
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    acc = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    best = tl.full((BLOCK_QUERIES,), _NO_SCORE, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if WINDOW is None:
        # Every query of the tile sees these keys, so they need no mask.
        begin = first_position // BLOCK_KEYS * BLOCK_KEYS
        acc, best, total = _attend(
            q, q_positions, acc, best, total, keys, values, pages, 0, begin,
            SCALE, WINDOW, PAGE_SIZE, KV_HEADS * DIM, DIM, BLOCK_KEYS, False,
        )  # fmt: skip
    else:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_KEYS * BLOCK_KEYS
    acc, best, total = _attend(
        q, q_positions, acc, best, total, keys, values, pages, begin, end,
        SCALE, WINDOW, PAGE_SIZE, KV_HEADS * DIM, DIM, BLOCK_KEYS, True,
    )  # fmt: skip
    tl.store(out + heads[:, None] * DIM + dims, acc / tl.maximum(total, 1e-30)[:, None], inside)


@triton.jit(do_not_specialize=("slots", "lengths"))
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    table_width: int,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one split of one row's keys, for one KV head."""
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    length = tl.load(lengths + row)
    oldest = 0 if WINDOW is None else tl.maximum(length - WINDOW, 0)
    split_size = tl.cdiv(length - oldest, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * split_size
    end = tl.minimum(begin + split_size, length)

    members = tl.arange(0, BLOCK_QUERIES)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = tl.program_id(0) * GROUP + members
    inside = (members < GROUP)[:, None] & (dims < DIM)
    acc, best, total = _attend(
        tl.load(queries + heads[:, None] * DIM + dims, inside, other=0.0),
        tl.zeros((BLOCK_QUERIES,), tl.int32) + end - 1,
        tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32),
        tl.full((BLOCK_QUERIES,), _NO_SCORE, tl.float32),
        tl.zeros((BLOCK_QUERIES,), tl.float32),
        keys + kv_head * DIM,
        values + kv_head * DIM,
        page_table + tl.load(slots + row).to(tl.int64) * table_width,
        begin, end, SCALE, None, PAGE_SIZE, KV_HEADS * DIM, DIM, BLOCK_KEYS, True,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a short row leaves some splits empty
    parts = heads * num_splits + split
    tl.store(out + parts[:, None] * DIM + dims, acc / total[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + parts, best + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=("num_splits",))
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: int,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    splits, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    at = head * num_splits + splits
    inside = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + at[:, None] * DIM + dims[None, :], inside, other=0.0)
    log_total = tl.load(log_totals + at, splits < num_splits, other=float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total))
    tl.store(out + head * DIM + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights), dims < DIM)


def prefill_attention(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, rows: PagedRows, window: int | None = None
) -> None:
    shape = _shape(queries, keys, window)
    block_queries, block_keys, num_warps, num_stages = _prefill_tiling(
        shape["BLOCK_DIM"] * keys.element_size()
    )
    num_rows = len(rows.slots)
    num_tiles = len(queries) * shape["GROUP"] // block_queries + num_rows
    _prefill[(num_tiles * shape["KV_HEADS"],)](
        *(queries, keys, values, out, *rows, num_rows, rows.page_table.stride(0)),
        **shape,
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=block_keys,
        num_warps=num_warps,
        num_stages=num_stages,
    )


def decode_attention(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, rows: PagedRows, window: int | None = None
) -> None:
    shape = _shape(queries, keys, window)
    block_keys, num_warps, num_stages = _decode_tiling(shape["BLOCK_DIM"] * keys.element_size())
    num_rows, (_, heads, dim) = len(rows.slots), queries.shape
    num_splits = _num_splits(num_rows * shape["KV_HEADS"], queries.device)
    parts, log_totals = out, None
    if num_splits > 1:
        parts = queries.new_empty(num_rows * heads, num_splits, dim, dtype=torch.float32)
        log_totals = parts.new_empty(num_rows * heads, num_splits)
    _decode[(num_rows * shape["KV_HEADS"], num_splits)](
        *(queries, keys, values, parts, log_totals, *rows[:3], rows.page_table.stride(0)),
        **shape,
        BLOCK_QUERIES=max(16, triton.next_power_of_2(shape["GROUP"])),
        BLOCK_KEYS=block_keys,
        num_warps=num_warps,
        num_stages=num_stages,
    )
    if num_splits > 1:
        _merge_splits[(num_rows * heads,)](
            parts, log_totals, out, num_splits, dim, shape["BLOCK_DIM"], MAX_SPLITS
        )


def _shape(queries: Tensor, keys: Tensor, window: int | None) -> dict:
    _, page_size, kv_heads, dim = keys.shape
    return {
        "SCALE": math.log2(math.e) / math.sqrt(dim),
        "WINDOW": window,
        "PAGE_SIZE": page_size,
        "KV_HEADS": kv_heads,
        "GROUP": queries.shape[1] // kv_heads,
        "DIM": dim,
        "BLOCK_DIM": max(16, 1 << (dim - 1).bit_length()),
    }


def _prefill_tiling(head_bytes: int) -> tuple[int, int, int, int]:
    """Queries and keys in a tile, warps and pipeline stages: within the 99 KB that Ada's blocks share."""
    return (128, 64, 8, 3) if head_bytes <= 256 else (32, 32, 4, 2)


def _decode_tiling(head_bytes: int) -> tuple[int, int, int]:
    """Keys in a tile, warps and pipeline stages."""
    return (64, 4, 3) if head_bytes <= 256 else (32, 4, 2)


def _num_splits(num_programs: int, device: torch.device) -> int:
    """Few rows can't fill the card alone, so each one's keys are split among several programs."""
    return max(1, min(MAX_SPLITS, 4 * _num_multiprocessors(device) // num_programs))


@functools.cache
def _num_multiprocessors(device: torch.device) -> int:
    # Triton's interpreter runs on a CPU; a small number keeps it quick, and still splits.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
