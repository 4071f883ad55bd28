"""Tile sizes for the experts' kernels.

Each tiling serves at least a doubling of the step's size, so the warm-up compiles them all.
"""

import functools
from typing import NamedTuple


class GroupedTiling(NamedTuple):
    block_pairs: int
    block_n: int  # rows of the weight; a gated GEMM has two for each output
    block_k: int  # for inputs of 16 bits; the FP8 GEMM always takes one group of scales at a time
    stages: int
    warps: int = 4
    registers: int | None = None  # a limit for each thread, so that more programs fit a multiprocessor


class GemvTiling(NamedTuple):
    block_n: int  # outputs
    warps: int


INVARIANT_TILING = GroupedTiling(64, 128, 64, stages=3)
INVARIANT_FOUR_BIT_TILING = GroupedTiling(64, 128, 128, stages=3)
FLOAT32_FOUR_BIT_TILING = GroupedTiling(16, 32, 128, stages=2)
_MOST_GEMV_THREADS = 512
_FEW_PAIRS = 12  # for each expert: up to here reading its weights is the bound, and then arithmetic
_MANY_PAIRS = 192  # for each expert: from here on, little of a large tile is padding
_GATED_BYTES = 256  # of weights, that a thread of the first GEMV holds in registers
_DOWN_BYTES = 640  # of weights and inputs, in the second, which loads its weights while the first runs
_LARGEST_GEMV_ROW = 2**15  # bytes; beyond it one output's weights and inputs overflow a program's registers


def widening_tiling(pairs: int, experts: int, gated: bool, large: bool) -> GroupedTiling:
    """Choose tiles for the grouped GEMM that multiplies in the inputs' type, `large` ones if they fit."""
    if pairs <= _FEW_PAIRS * experts:
        return GroupedTiling(16, 64 if gated else 32, 128, stages=4)
    if large and pairs >= _MANY_PAIRS * experts:
        return GroupedTiling(128, 256, 64, stages=3, warps=8)
    return INVARIANT_TILING


def fp8_tiling(pairs: int, experts: int, gated: bool) -> GroupedTiling:
    """Choose tiles for the grouped GEMM that multiplies in FP8."""
    if pairs <= _FEW_PAIRS * experts:
        return GroupedTiling(16, 64, 128, stages=5) if gated else GroupedTiling(16, 128, 128, stages=3)
    return GroupedTiling(64, 128, 128, stages=3, registers=168)


def four_bit_tiling(pairs: int, experts: int, large: bool) -> GroupedTiling:
    """Choose tiles for 4-bit weights. Each tile widens them anew, so it should take all an expert has."""
    if pairs <= 8 * experts:
        return GroupedTiling(16, 64, 256, stages=3)
    if pairs < 32 * experts:
        return GroupedTiling(32, 128, 128, stages=3)
    if large and pairs > 64 * experts:
        return GroupedTiling(128, 128, 128, stages=3)
    return INVARIANT_FOUR_BIT_TILING


@functools.cache
def gemv_tiling(rows: int, k: int, item_bytes: int, gated: bool) -> GemvTiling | None:
    """Choose tiles for one token, each of whose outputs needs `rows` whole rows of weights, if they fit."""
    block_k = 1 << (k - 1).bit_length()
    row_bytes = rows * block_k * item_bytes
    if row_bytes > _LARGEST_GEMV_ROW:
        return None
    if gated:
        warps = min(8, max(1, block_k // 512))
        outputs = _GATED_BYTES * 32 * warps // row_bytes
    else:
        warps = min(8, max(1, block_k * item_bytes // 512))
        outputs = (_DOWN_BYTES * 32 * warps - rows * block_k * 2) // row_bytes
    return GemvTiling(1 << (min(8, max(1, outputs)).bit_length() - 1), warps)


def threads_for(k: int) -> int:
    """Count the threads that take a row of 4-bit weights in a GEMV, 32 weights each."""
    return max(4, 1 << (k // 32 - 1).bit_length())


@functools.cache
def four_bit_gemv_tiling(per_token: int, k: int, as_integers: bool, gated: bool) -> GemvTiling | None:
    """Choose tiles for one token and 4-bit weights, if a program has the threads for an output's rows."""
    threads = threads_for(k) << (0 if gated else (per_token - 1).bit_length())
    if threads > _MOST_GEMV_THREADS:
        return None
    # Widened weights take four times the registers, of which the largest program's threads have half.
    rows = 16 if as_integers else 4 if threads < _MOST_GEMV_THREADS else 2
    return GemvTiling(rows // 2 if gated else rows, max(1, threads // 32))
