"""How a product with an FP8 weight is cut among programs. The rules were fitted on an H100."""

import functools
from typing import NamedTuple

from minisgl_kernels.card import Card


class Tiling(NamedTuple):
    rows: int
    lines: int  # of the weight; a gated product has two for each output
    depth: int
    stages: int = 1
    warps: int = 4
    ahead: int = 0  # how much of each line is fetched before the inputs are there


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
