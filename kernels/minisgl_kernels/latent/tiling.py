"""Tile sizes for dense latent attention. They follow from registers and shared memory, and were not timed."""

from typing import NamedTuple

from minisgl_kernels.card import Card

MAX_SPLITS = 320  # more than two programs for each multiprocessor of an H200
MAX_QUERIES = 64  # in a tile of the absorbed form, whose float32 sums then take half of the registers


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def num_kv_splits(card: Card) -> int:
    """Into how many equal parts split-KV cuts a step's work."""
    return min(2 * card.multiprocessors, MAX_SPLITS)


def absorbed_tiling(heads: int, decoding: bool, item_bytes: int, card: Card) -> Tiling:
    """A tile's queries are (token, head) pairs of one row, since all heads read the same latents."""
    if item_bytes > 2:
        return Tiling(16, 16, 8, 1)
    # Looking up pages takes stages of its own, so five stages hold two tiles of latents.
    if decoding and heads <= 16:
        return Tiling(16, 32, 8, 5)
    if not card.has_large_tiles:
        return Tiling(32, 16, 8, 5)
    return Tiling(32 if decoding and heads <= 32 else MAX_QUERIES, 32, 8, 5)


def expanded_tiling(value_dim: int, item_bytes: int, card: Card) -> Tiling:
    """A tile's queries are tokens of one row, for one head."""
    if item_bytes > 2:
        return Tiling(16, 16, 8, 1)
    if value_dim > 128:
        return Tiling(128, 32, 8, 3) if card.has_large_tiles else Tiling(64, 16, 8, 3)
    return Tiling(128, 64, 8, 3) if card.has_large_tiles else Tiling(64, 32, 4, 3)
