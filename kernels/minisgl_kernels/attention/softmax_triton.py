"""The online-softmax inner loop of paged flash attention, shared by the prefill and decode kernels.

A query tile holds (token, query head) pairs of one GQA group, so they all share one read of K and V.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query with no visible key yet gives no NaN
_LOG2_E = tl.constexpr(math.log2(math.e))


def attention_constants(queries: Tensor, keys: Tensor, scale: float | None) -> dict[str, Any]:
    """The compile-time arguments of the attention kernels. GROUP is query heads per KV head."""
    _, page_size, kv_heads, dim = keys.shape
    return {
        "PAGE_SIZE": page_size,
        "KV_HEADS": kv_heads,
        "GROUP": queries.shape[1] // kv_heads,
        "DIM": dim,
        "SCALE": math.log2(math.e) * (scale or dim**-0.5),  # for a softmax in base 2
        "BLOCK_DIM": max(32 if keys.element_size() == 1 else 16, 1 << (dim - 1).bit_length()),
    }


@triton.jit
def find_tile(
    starts: tl.tensor, num_rows: int, tile: tl.tensor, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Find the row that a query tile belongs to, by binary search in `starts`.

    Returns the row, its first token, its number of tokens, and the tile's first (token, head) pair in the
    row. That pair may lie past the row's end, and then the tile is empty.

    Row r's first tile is (pairs in earlier rows) // BLOCK_QUERIES + r. The + r leaves room for each row's
    last, partly filled tile.
    """
    origin, row, above = tl.load(starts), tile * 0, num_rows
    while above - row > 1:
        middle = (row + above) // 2
        reached = (tl.load(starts + middle) - origin) * GROUP // BLOCK_QUERIES + middle <= tile
        row, above = tl.where(reached, middle, row), tl.where(reached, above, middle)
    start = tl.load(starts + row)
    first_pair = (tile - (start - origin) * GROUP // BLOCK_QUERIES - row) * BLOCK_QUERIES
    return row, start, tl.load(starts + row + 1) - start, first_pair


@triton.jit
def find_kv_indices(pages: tl.tensor, positions: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the KV indices of `positions`, given a pointer to the sequence's row of the page table."""
    return tl.load(pages + positions // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def start_softmax(q: tl.tensor, VALUE_SPLITS: tl.constexpr = 1) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax's initial state per query: weighted sum of values, max score, sum of weights."""
    best = tl.full((q.shape[0],), NO_SCORE, tl.float32)
    acc = tl.zeros((q.shape[0], q.shape[1] // VALUE_SPLITS), tl.float32)
    return acc, best, tl.zeros((q.shape[0],), tl.float32)


@triton.jit
def start_from_sinks(sinks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The max score and sum of weights after one key that has the sink's score, given a pointer per query."""
    best = tl.load(sinks, mask, other=0.0).to(tl.float32) * _LOG2_E
    return tl.maximum(best, NO_SCORE), tl.full(best.shape, 1.0, tl.float32)


@triton.jit
def attend(
    q: tl.tensor,
    q_positions: tl.tensor,
    softmax: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    last_seen: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Update the online softmax state with the keys from `begin` up to `end`. Exponentials are in base 2.

    If the state is narrower than `q`, it sums only that many of the values' dimensions, from `values` on.
    A query sees keys up to its own position, or up to its entry of `last_seen` if that is given.
    """
    acc, best, total = softmax
    dims = tl.arange(0, q.shape[1])[None, :]
    FP8: tl.constexpr = keys.dtype.element_ty.is_fp8()
    if FP8:
        # Load FP8 as 16-bit pairs, since shared memory can't transpose bytes. The tensor cores' FP8
        # accumulation is too coarse for a long context, so K and V are upcast, and float16 is the cheapest.
        keys, values = keys.to(tl.pointer_type(tl.int16)), values.to(tl.pointer_type(tl.int16))
        dims = tl.arange(0, q.shape[1] // 2)[None, :]
        q, odd_q = tl.split(
            tl.reshape(q.to(tl.float16) if q.dtype == tl.bfloat16 else q, (q.shape[0], dims.shape[1], 2))
        )
        acc, odd_acc = tl.split(tl.reshape(acc, (q.shape[0], acc.shape[1] // 2, 2)))
    WIDTH: tl.constexpr = DIM // 2 if FP8 else DIM
    if WINDOW is not None:
        first_seen = tl.min(q_positions) - WINDOW + 1
    for first in range(begin, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        # Past the end, reread the last key: the cache after it may hold anything, NaN included.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        if WINDOW is not None:  # likewise before the window, where the pages may have been freed and reused
            read = tl.maximum(read, first_seen)
        heads = find_kv_indices(pages, read, PAGE_SIZE)[:, None] * (KV_HEADS * WIDTH)
        at = heads + dims
        k = tl.load(keys + at) if q.shape[1] == WIDTH else tl.load(keys + at, dims < WIDTH, other=0)
        if acc.shape[1] < q.shape[1]:
            v = tl.load(values + heads + tl.arange(0, acc.shape[1])[None, :])
        else:
            v = tl.load(values + at) if q.shape[1] == WIDTH else tl.load(values + at, dims < WIDTH, other=0)
        k = tl.trans(k)
        scores = tl.dot(q, _widen(k, 0).to(q.dtype) if FP8 else k, input_precision="ieee")
        if FP8:
            scores = tl.dot(odd_q, _widen(k, 1).to(q.dtype), scores, input_precision="ieee")
        if MASKED:
            visible = positions[None, :] <= (q_positions if last_seen is None else last_seen)[:, None]
            if WINDOW is not None:
                visible &= positions[None, :] > q_positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        weights, decay = weights.to(q.dtype), decay[:, None]
        acc = tl.dot(weights, _widen(v, 0).to(q.dtype) if FP8 else v, acc * decay, input_precision="ieee")
        if FP8:
            odd_acc = tl.dot(weights, _widen(v, 1).to(q.dtype), odd_acc * decay, input_precision="ieee")
        best = new_best
    return tl.interleave(acc, odd_acc) if FP8 else acc, best, total


@triton.jit
def _widen(pairs: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """Convert the even or the odd FP8 number of each int16 to float16.

    This uses inline PTX, because the compiler's own conversion takes four times the instructions.
    """
    if cuda_capability_geq(8, 9):
        widened = tl.inline_asm_elementwise(
            "{.reg .b16 even, odd; .reg .b32 both; prmt.b32 both, $1, 0, 0x3120; mov.b32 {even, odd}, both; "
            + ("cvt.rn.f16x2.e4m3x2 $0, odd;}" if ODD else "cvt.rn.f16x2.e4m3x2 $0, even;}"),
            "=r,r", [pairs], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        widened = (pairs >> 8 * ODD).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return widened
