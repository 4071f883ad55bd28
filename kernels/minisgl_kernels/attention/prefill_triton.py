from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.attention.rows_triton import ROW_ARGUMENTS
from minisgl_kernels.attention.softmax_triton import (
    attend,
    attention_constants,
    find_tile,
    start_from_sinks,
    start_softmax,
)
from minisgl_kernels.card import Card, card_of
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit(do_not_specialize=("num_rows", *ROW_ARGUMENTS))
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    num_rows: int,
    table_width: int,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Flash attention for one tile of a row's (token, query head) pairs and one KV head."""
    # A prompt's last tiles have the most keys to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    row, start, count, first_pair = find_tile(starts, num_rows, tile, GROUP, BLOCK_QUERIES)
    wait_for_inputs()
    if first_pair >= count * GROUP:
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
    softmax = start_softmax(q)
    if sinks is not None:
        best, total = start_from_sinks(sinks + kv_head * GROUP + pairs % GROUP, pairs < count * GROUP)
        softmax = softmax[0], best, total
    if WINDOW is None:
        # Every query of the tile sees these keys, so they need no mask.
        begin = first_position // BLOCK_KEYS * BLOCK_KEYS
        softmax = attend(
            q,
            q_positions,
            softmax,
            keys,
            values,
            pages,
            0,
            begin,
            WINDOW,
            PAGE_SIZE,
            KV_HEADS,
            DIM,
            SCALE,
            BLOCK_KEYS,
            False,
        )
    else:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_KEYS * BLOCK_KEYS
    acc, _, total = attend(
        q,
        q_positions,
        softmax,
        keys,
        values,
        pages,
        begin,
        end,
        WINDOW,
        PAGE_SIZE,
        KV_HEADS,
        DIM,
        SCALE,
        BLOCK_KEYS,
        True,
    )
    tl.store(out + heads[:, None] * DIM + dims, acc / tl.maximum(total, 1e-30)[:, None], inside)


def _launch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rows: PagedRows,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    *,
    invariant: bool,
) -> None:
    constants, card = attention_constants(queries, keys, scale), card_of(queries.device)
    num_rows, (tokens, heads, _) = rows.slots.shape[0], queries.shape
    if invariant:
        # A huge window selects the single masked loop, whose key tiles start at fixed positions.
        # With one tiling for all batches, that fixes the order of summation.
        window = window or 2**30
    block_queries, block_keys, warps, stages = prefill_tiling(
        tokens * heads, constants["BLOCK_DIM"], queries.element_size(), card, invariant
    )
    num_tiles = tokens * constants["GROUP"] // block_queries + num_rows
    _prefill[(num_tiles * constants["KV_HEADS"],)](
        *(queries, keys, values, out, sinks, *rows, num_rows, rows.page_table.stride(0), window),
        **constants,
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=block_keys,
        num_warps=warps,
        num_stages=stages,
        launch_pdl=card.supports_pdl,
    )


prefill_attention = partial(_launch, invariant=False)
invariant_prefill_attention = partial(_launch, invariant=True)


def prefill_tiling(
    pairs: int, dim: int, item_bytes: int, card: Card, invariant: bool
) -> tuple[int, int, int, int]:
    """Choose (queries per tile, keys per tile, warps, pipeline stages).

    `pairs` is tokens x query heads, and `dim` the head size rounded up to a power of two. The smaller tiles
    fit in Ada's 99 KB of shared memory.
    """
    if dim == 256 and item_bytes == 2:
        # The output tile takes half of the registers, so a key tile has half the keys.
        if not card.has_large_tiles:
            return 64, 32, 8, 3
        overfills_the_card = pairs > 64 * card.multiprocessors  # which runs one such program on each SM
        return (128, 32, 8, 5) if overfills_the_card and not invariant else (64, 32, 4, 5)
    if dim * item_bytes > 512:
        return 16, 16, 8, 2
    if dim * item_bytes > 256:
        return 32, 32, 4, 2
    if invariant:
        return 64, 64, 4, 5 if card.has_large_tiles else 3
    fills_the_card = pairs >= 128 * card.multiprocessors
    return (128, 64, 8, 5) if fills_the_card and card.has_large_tiles else (64, 64, 4, 3)
