"""Tile sizes for a GEMM with a 4-bit weight. The rules come from instruction counts, not from timings."""

import functools
from typing import NamedTuple

from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv


class GemvTiling(NamedTuple):
    block_n: int  # rows of the weight; a gated GEMM has two for each output
    warps: int  # each takes 1024 along K at a time
    prefetch: bool = False  # fetch the rest of the rows into L2 before the inputs are there
    lookahead: int = 0  # fetch into L2 the rows of the program that is this many later
    registers: int | None = None  # a limit for each thread, so that more programs fit on a multiprocessor


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int  # a multiple of 128
    stages: int
    warps: int = 4
    split_warps: bool = False  # split-K among a program's warps, which rules out Hopper's own instruction
    split_programs: int = 1  # split-K among programs, whose sums a second kernel adds up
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
    return GemvTiling(16 if n * warps >= 128 * card.multiprocessors else 8, warps, prefetch=True)


@functools.cache
def choose_tiling(m: int, n: int, k: int, card: Card) -> Tiling:
    m = min(256, 1 << (m - 1).bit_length())  # sizes that the warm-up reaches
    if m <= 16 and n < 64 * card.multiprocessors and k >= 512:
        return Tiling(16, 32, 512, 4 if card.has_large_tiles else 3, split_warps=True)
    if m <= 16:
        return Tiling(16, 64, 256, 4, prefetch_k=1024)
    if m <= 64 or not card.has_large_tiles:
        tiling, wanted = Tiling(32 if m <= 32 else 64, 64, 128, 4, tma=card.has_large_tiles), 2
    else:
        tiling, wanted = Tiling(128, 128, 128, 4, warps=8, tma=True), 1
    programs = cdiv(m, tiling.block_m) * cdiv(n, tiling.block_n)
    splits = min(4, k // 1024, wanted * card.multiprocessors // programs)
    return tiling._replace(split_programs=4 if splits == 4 else 2 if splits >= 2 else 1)
