import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.prefill_tiling import prefill_tiling
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.attention.rows_triton import ROW_ARGUMENTS
from minisgl_kernels.attention.softmax_triton import (
    attend,
    attention_constants,
    find_tile,
    start_from_sinks,
    start_softmax,
)
from minisgl_kernels.card import card_of
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit(do_not_specialize=("num_rows", "lookahead", *ROW_ARGUMENTS))
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    lookahead: tl.tensor,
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
    VALUE_SPLITS: tl.constexpr,
) -> None:
    """Flash attention for one tile of a row's (token, query head) pairs and one KV head.

    Where a tile's output would not fit in registers, VALUE_SPLITS programs each compute all of its scores,
    and a part of its dimensions.
    """
    # A prompt's last tiles have the most keys to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    if VALUE_SPLITS > 1:
        program, first_dim = program // VALUE_SPLITS, program % VALUE_SPLITS * (DIM // VALUE_SPLITS)
        values += first_dim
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
    last_seen = None
    if lookahead is not None:  # decided at compile time, like the sinks
        last_seen = q_positions + tl.load(lookahead + start + pairs // GROUP, pairs < count * GROUP, other=0)
        end = tl.minimum(length, tl.max(last_seen) + 1)
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_width
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    softmax = start_softmax(q, VALUE_SPLITS)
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
        last_seen,
    )
    if VALUE_SPLITS > 1:
        dims, inside = first_dim + tl.arange(0, acc.shape[1])[None, :], (pairs < count * GROUP)[:, None]
    tl.store(out + heads[:, None] * DIM + dims, acc / tl.maximum(total, 1e-30)[:, None], inside)


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rows: PagedRows,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lookahead: Tensor | None = None,
    *,
    invariant: bool = False,
) -> None:
    constants, card = attention_constants(queries, keys, scale), card_of(queries.device)
    num_rows, (tokens, heads, dim) = rows.slots.shape[0], queries.shape
    if invariant:
        # A huge window selects the single masked loop, whose key tiles start at fixed positions.
        # With one tiling for all batches, that fixes the order of summation.
        window = window or 2**30
    # Steps with images are large. They all take the largest step's tiling, so that one warms up the rest.
    pairs = tokens * heads if lookahead is None else 2**30
    tiling = prefill_tiling(pairs, dim, queries.element_size(), keys.element_size(), card, invariant)
    num_tiles = tokens * constants["GROUP"] // tiling.queries + num_rows
    _prefill[(num_tiles * constants["KV_HEADS"] * tiling.value_splits,)](
        *(queries, keys, values, out, sinks, lookahead, *rows, num_rows, rows.page_table.stride(0), window),
        **constants,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        VALUE_SPLITS=tiling.value_splits,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=card.supports_pdl,
    )
