"""Tile sizes for a GEMM of [M, K] by [N, K]. The rules were fitted on Hopper, inside whole layers."""

import functools
from typing import NamedTuple

from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv


class Tiling(NamedTuple):
    block_m: int
    block_n: int  # rows of the weight; a gated GEMM has two for each output
    block_k: int
    stages: int = 1
    prefetch_k: int = 0  # how much of the weight is fetched, along K, before the inputs are there
    split_k: int = 1  # among a program's warps
    warps: int = 4


@functools.cache
def choose_tiling(m: int, n: int, k: int, item_bytes: int, card: Card) -> Tiling | None:
    """Choose the tiles, or return None to leave the GEMM to cuBLAS."""
    narrows = n <= k
    if m == 1 and item_bytes == 2 and n * k <= 2**22 and k <= 4096:
        # Latency is the bound, so a narrow GEMV asks for whole rows at once.
        whole_row = max(1024, 1 << (k - 1).bit_length())
        return Tiling(1, 4 if k > 2048 else 2, whole_row) if narrows else Tiling(1, 4, 1024, warps=2)
    if m == 1:
        return Tiling(1, 4, 1024, prefetch_k=2048) if narrows else Tiling(1, 2 if n * k > 2**23 else 8, 1024)
    if item_bytes > 2:
        return None
    if not card.has_large_tiles:
        return Tiling(16, 32, 128, stages=6) if m <= 16 else None

    def block_n_for_one_wave(block_m: int) -> int:
        """Find the smallest block that leaves no multiprocessor with two programs."""
        block_n = cdiv(n * cdiv(m, block_m), card.multiprocessors)
        return max(8, 1 << (block_n - 1).bit_length())

    if narrows and m <= 16:
        block_n = min(64, block_n_for_one_wave(16))
        return Tiling(
            16, block_n, 256 if block_n == 64 else 512, 5 if block_n == 8 else 4, prefetch_k=1024, split_k=4
        )
    if narrows and m <= 64 and (block_n := block_n_for_one_wave(32)) <= 16:
        return Tiling(32, block_n, 512, stages=4, prefetch_k=1024, split_k=4)
    block_n = block_n_for_one_wave(64)
    if m <= 64 and block_n <= 32:
        return Tiling(64, 32, 256, stages=4, prefetch_k=512)
    if m <= 16 and cdiv(n, 64 * card.multiprocessors) == 3:
        return Tiling(16, 64, 128, stages=3)  # three of these fit a multiprocessor, so all run in one wave
    if m <= 16:
        return Tiling(16, 64 if block_n == 64 else 32, 128, stages=6)
    if m <= 64 or (m <= 128 and block_n <= 64 and not narrows):
        return Tiling(64, 64, 128, stages=5, prefetch_k=512)
    return None


@functools.cache
def invariant_tiling(m: int, n: int, item_bytes: int, card: Card) -> Tiling:
    """Choose tiles that all sum alike: no split-K, and 64 rows or more, or Hopper changes its instruction."""
    if item_bytes > 2 or not card.has_large_tiles:
        return Tiling(64, 64, 32, stages=3)
    outputs = cdiv(m, 64) * 64 * n // card.multiprocessors  # for each multiprocessor
    if outputs <= 64 * 32:
        return Tiling(64, 32, 128, stages=8, prefetch_k=1024)
    if outputs <= 64 * 64 or m <= 64:
        return Tiling(64, 64, 128, stages=5, prefetch_k=512)
    if outputs <= 128 * 64:
        return Tiling(64, 128, 128, stages=4) if 0 < m % 128 <= 64 else Tiling(128, 64, 128, stages=4)
    if outputs <= 128 * 128 or m <= 256:
        return Tiling(128, 128, 64, stages=6, warps=8)
    return Tiling(128, 256, 64, stages=4, warps=8)
