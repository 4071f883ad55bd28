"""Tile sizes and launch options for decode attention.

Those for heads of up to 128 were tuned on an H100 or H200, timing whole layers. Those for heads of more than
256 were chosen by the compiler's shared memory and spills, and never timed.
"""

from typing import NamedTuple

from minisgl_kernels.attention.decode import KEY_TILE
from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv


class SplitTiling(NamedTuple):
    """The launch configuration of the split-KV kernel."""

    keys: int  # per tile
    warps: int
    stages: int
    programs: int  # per multiprocessor
    prefetch_keys: int = 0  # keys to prefetch while the previous kernel still computes the queries
    # PDL packs programs onto whichever multiprocessors are free first. A long kernel then waits for those.
    pdl: bool = False


def split_tiling(row_heads: int, dim: int, item_bytes: int) -> SplitTiling:
    """Choose the split-KV kernel's configuration. `row_heads` is rows x KV heads.

    An FP8 cache (`item_bytes` 1) gets the tiles of the 16-bit type that it is converted to, and more
    programs.
    """
    head_bytes, more = dim * max(2, item_bytes), item_bytes == 1
    if dim > 256:  # a tile of keys takes 16 KB, as with heads of 256, so that it can be double-buffered
        if item_bytes == 4:
            return SplitTiling(16, 8, 2, programs=2)
        if row_heads <= 128:
            return SplitTiling(32 // item_bytes, 4, 5, programs=1 + more, prefetch_keys=32, pdl=True)
        return SplitTiling(32 // item_bytes, 4, 5, programs=2)
    if _is_wide_and_16_bit(dim, max(2, item_bytes)):
        if row_heads <= 128:
            return SplitTiling(32, 4, 5, programs=1 + more, prefetch_keys=64, pdl=True)
        return SplitTiling(32, 2, 5, programs=4 if more else 2)
    if head_bytes > 256:
        return SplitTiling(32, 4, 2, programs=2)
    keys = 64 if head_bytes <= 128 else 32
    if row_heads <= 128:
        return SplitTiling(2 * keys, 2, 3, programs=3, prefetch_keys=64, pdl=True)
    return SplitTiling(keys, 1, 5, programs=3 + more)


def num_kv_splits(
    num_rows: int, kv_heads: int, dim: int, item_bytes: int, card: Card, window: int | None
) -> int:
    """The number of KV splits: as many as the GPU can run at once, or as the rows' windows can fill."""
    tiling = split_tiling(num_rows * kv_heads, dim, item_bytes)
    at_once = max(1, tiling.programs * card.multiprocessors // kv_heads)
    return min(at_once, num_rows * cdiv(window, max(KEY_TILE, tiling.keys))) if window else at_once


def cascade_tiling(dim: int, item_bytes: int, card: Card) -> tuple[int, int, int, int]:
    """The cascade kernel's (queries per tile, keys per tile, warps, pipeline stages)."""
    if _is_wide_and_16_bit(dim, item_bytes):
        return (64, 32, 4, 5) if card.has_large_tiles else (64, 32, 8, 3)
    if dim > 256 and item_bytes == 2:
        return 32, 32, 8, 5 if card.has_large_tiles else 3
    if dim * item_bytes > 512:
        return 16, 16, 8, 2
    return (64, 64, 4, 5 if card.has_large_tiles else 3) if dim * item_bytes <= 256 else (32, 32, 4, 2)


def merge_tiling(num_rows: int, dim: int) -> tuple[int, int, int]:
    """The merge kernel's (heads per tile, partial results per tile, warps).

    The fewer the rows, the more splits each is cut into, and so the more partial results it has.
    """
    if num_rows <= 16:
        return 1, 8, 1 if dim <= 256 else 4
    return 8 if dim <= 256 else 2, 2, 4


def _is_wide_and_16_bit(dim: int, item_bytes: int) -> bool:
    """Whether a head is padded to 256 numbers of 16 bits."""
    return 128 < dim <= 256 and item_bytes == 2
