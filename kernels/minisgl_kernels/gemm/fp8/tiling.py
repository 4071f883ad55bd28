"""Tile sizes for a GEMM with an FP8 weight. The rules for FP8 inputs were fitted on an H100."""

import functools

from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.gemm.linear_tiling import Tiling

INVARIANT_TILING = Tiling(64, 64, 128, stages=5)
INVARIANT_WIDENING_TILING = Tiling(64, 64, 64, stages=4)


@functools.cache
def choose_tiling(m: int, n: int, k: int, card: Card) -> Tiling:
    if m == 1 and min(n, k) >= 4096 and k % 2048 == 0:
        # There are programs enough to take eight rows each, and so to convert each input half as often.
        return Tiling(1, 8, 2048) if n > k else Tiling(1, 8, 1024, warps=2)
    if m == 1:
        return Tiling(1, 4, 4096, warps=8) if k % 4096 == 0 else Tiling(1, 4, 2048 if k % 2048 == 0 else 1024)
    waves = _waves(m, n, card)
    if waves > 2 or not card.has_large_tiles:
        return Tiling(64, 128, 128, stages=3)
    if waves > 1:
        return Tiling(64, 64, 128, stages=5, prefetch_k=512)
    return (
        Tiling(64, 64, 256, stages=4, prefetch_k=512)
        if waves > 0.5
        else Tiling(64, 32, 256, stages=6, prefetch_k=1024)
    )


def suits_cublas(m: int, n: int, card: Card) -> bool:
    return m > 64 and _waves(m, n, card) > 2


def widening_tiling(m: int, n: int, item_bytes: int, card: Card) -> Tiling:
    """Choose tiles for a GEMM in the inputs' type. They fit the shared memory of every card."""
    if m > 16 or item_bytes > 2:
        return INVARIANT_WIDENING_TILING
    return Tiling(16, 64 if _waves(m, n, card) > 2 else 32, 128, stages=5)


def suits_workspace(m: int) -> bool:
    """Whether to widen the weight once, through memory, rather than in registers for every 64 rows."""
    return m > 256


def _waves(m: int, n: int, card: Card) -> float:
    """Count the tiles of 64 x 64 for each multiprocessor."""
    return cdiv(m, 64) * n / 64 / card.multiprocessors
