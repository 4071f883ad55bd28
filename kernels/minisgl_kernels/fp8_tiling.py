"""How a product with an FP8 weight is cut among programs. The rules were fitted on an H100."""

import functools

from minisgl_kernels.card import Card
from minisgl_kernels.linear_tiling import Tiling

INVARIANT_TILING = Tiling(64, 64, 128, stages=5)


@functools.cache
def choose_tiling(rows: int, lines: int, depth: int, card: Card) -> Tiling:
    if rows == 1:
        return Tiling(1, 8, 1024, ahead=4096)
    if rows > 256 or not card.has_large_tiles:
        return Tiling(64, 128, 128, stages=3)
    narrow = lines * -(-rows // 64) <= 32 * card.multiprocessors
    return Tiling(64, 32, 256, stages=6, ahead=1024) if narrow else Tiling(64, 64, 128, stages=5, ahead=512)


def suits_cublas(rows: int, lines: int, depth: int) -> bool:
    return rows > 256
