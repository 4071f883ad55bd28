"""Tile sizes and launch options for prefill attention.

Those for heads of more than 256 were chosen by the compiler's shared memory and spills, and never timed.
"""

from typing import NamedTuple

from minisgl_kernels.card import Card


class PrefillTiling(NamedTuple):
    queries: int  # per tile
    keys: int  # per tile
    warps: int
    stages: int
    value_splits: int = 1  # how many programs divide a tile's output dimensions among them


def prefill_tiling(
    pairs: int, dim: int, item_bytes: int, cache_bytes: int, card: Card, invariant: bool
) -> PrefillTiling:
    """`pairs` is tokens x query heads. The smaller tiles fit in Ada's 99 KB of shared memory."""
    if dim > 256 and item_bytes == 2:
        if not card.has_large_tiles:
            return PrefillTiling(32, 32, 8, 3)
        if dim == 512 and cache_bytes == 2:
            # Hopper's wgmma takes 64 queries at a time, and registers hold only half of their output.
            return PrefillTiling(128, 32, 8, 3, value_splits=2)
        return PrefillTiling(32, 64 // cache_bytes, 8, 3)
    if dim > 128 and item_bytes == 2:
        # The output tile takes half of the registers, so a key tile has half the keys.
        if not card.has_large_tiles:
            return PrefillTiling(64, 32, 8, 3)
        overfills_the_card = pairs > 64 * card.multiprocessors  # which runs one such program on each SM
        return (
            PrefillTiling(128, 32, 8, 5)
            if overfills_the_card and not invariant
            else PrefillTiling(64, 32, 4, 5)
        )
    if dim * item_bytes > 512:
        return PrefillTiling(16, 16, 8, 2)
    if dim * item_bytes > 256:
        return PrefillTiling(32, 32, 4, 2)
    if invariant:
        return PrefillTiling(64, 64, 4, 5 if card.has_large_tiles else 3)
    fills_the_card = pairs >= 128 * card.multiprocessors
    return (
        PrefillTiling(128, 64, 8, 5)
        if fills_the_card and card.has_large_tiles
        else PrefillTiling(64, 64, 4, 3)
    )
