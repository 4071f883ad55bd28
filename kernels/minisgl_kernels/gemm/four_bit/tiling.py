"""Tile sizes for a GEMM with a 4-bit weight. The rules come from timings on an H200."""

import functools
from typing import NamedTuple

from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv


class GemvTiling(NamedTuple):
    block_n: int  # rows of the weight; a gated GEMM has two for each output
    warps: int  # each takes 1024 along K at a time


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int  # a multiple of 128
    stages: int
    warps: int = 4
    splits: int = 1  # split-K among programs, whose sums a second kernel adds up
    prefetch_k: int = 2048  # how much of the weight is fetched, along K, before the inputs are there
    tma: bool = False  # Hopper's TMA fetches the inputs


INVARIANT_TILING = Tiling(64, 64, 128, 3)
FLOAT32_TILING = Tiling(16, 32, 128, 2)


def suits_cublas(m: int) -> bool:
    """Say whether there are enough rows to pay for widening the weight in memory."""
    return m > 384


@functools.cache
def gemv_tiling(n: int, k: int, card: Card) -> GemvTiling:
    warps = 4 if k % 4096 == 0 else 2 if k % 2048 == 0 else 1
    return GemvTiling(16 if n * warps >= 64 * card.multiprocessors else 8, warps)


@functools.cache
def choose_tiling(m: int, n: int, k: int, card: Card) -> Tiling:
    """Choose tiles of which several fit a multiprocessor, so that one widens while another multiplies."""
    m, hopper = min(256, 1 << (m - 1).bit_length()), card.has_large_tiles  # sizes that the warm-up reaches
    if m <= 16:
        tiling, per_multiprocessor = Tiling(16, 64, 256, 4), 3
    elif not hopper:
        tiling, per_multiprocessor = Tiling(min(m, 64), 64, 128, 4), 2
    elif m <= 64:
        tiling, per_multiprocessor = Tiling(m, 64, 256 if m == 32 else 128, 3), 3
    else:
        tiling, per_multiprocessor = Tiling(128, 64, 128, 3), 2
    programs = cdiv(m, tiling.block_m) * cdiv(n, tiling.block_n)
    room = min(k // 1024, per_multiprocessor * card.multiprocessors // programs)
    splits = 4 if room >= 4 else 2 if room >= 2 else 1
    return tiling._replace(splits=splits, prefetch_k=1024 if m <= 16 and splits == 1 else 2048, tma=hopper)
