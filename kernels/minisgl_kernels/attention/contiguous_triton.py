"""Flash attention on Hopper's tensor memory accelerator (TMA), which is fast but can't follow a page table.

An online softmax spends much of its time tracking the running max, and rescaling its sums. Subtracting any
other number gives the same result, unless a weight overflows. So the max is taken over the diagonal tiles
alone, and stays fixed for all earlier keys. The rare tile that overflows is computed again with a running
max, which float16 always uses.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minisgl_kernels.attention.softmax_triton import start_from_sinks, start_softmax
from minisgl_kernels.cdiv import cdiv

_LARGEST_SUM = tl.constexpr(2.0**96)  # of a query's weights; float32 then has room for them times any value


@triton.jit
def _attend(
    q: tl.tensor,
    q_positions: tl.tensor,
    softmax: tl.tuple,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    column: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    RESCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the keys from `begin` up to `end` to the softmax. Only `q_positions` brings a mask."""
    acc, best, total = softmax
    BLOCK_KEYS: tl.constexpr = keys.block_shape[0]
    for first in range(begin, end, BLOCK_KEYS):
        scores = tl.dot(q, keys.load([first, column]).T, input_precision="ieee")
        if q_positions is not None:
            visible = first + tl.arange(0, BLOCK_KEYS)[None, :] <= q_positions[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        if RESCALES:
            new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
            decay = tl.exp2(best - new_best)
            acc, best, total = acc * decay[:, None], new_best, total * decay
        weights = tl.exp2(scores * SCALE - best[:, None])
        total += tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), values.load([first, column]), acc, input_precision="ieee")
    return acc, best, total


@triton.jit
def _start(q: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    acc, best, total = start_softmax(q)
    if sinks is not None:
        best, total = start_from_sinks(sinks + head + tl.zeros(best.shape, tl.int32), True)
    return acc, best, total


@triton.jit(do_not_specialize=("num_earlier",))
def _contiguous_attention(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    sinks: tl.tensor,
    num_earlier: int,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """One head, for a tile of the tokens that follow `num_earlier` others. The last tiles start first."""
    BLOCK_QUERIES: tl.constexpr = queries.block_shape[0]
    BLOCK_KEYS: tl.constexpr = keys.block_shape[0]
    DIM: tl.constexpr = keys.block_shape[1]
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_QUERIES
    q, column = queries.load([first, head * DIM]), head // GROUP * DIM
    positions = num_earlier + first + tl.arange(0, BLOCK_QUERIES)
    diagonal, end = (num_earlier + first) // BLOCK_KEYS * BLOCK_KEYS, num_earlier + first + BLOCK_QUERIES

    softmax = _attend(q, positions, _start(q, sinks, head), keys, values, column, diagonal, end, SCALE, True)
    HAS_NARROW_RANGE: tl.constexpr = q.dtype == tl.float16
    acc, _, total = _attend(q, None, softmax, keys, values, column, 0, diagonal, SCALE, HAS_NARROW_RANGE)
    if tl.max(total) > _LARGEST_SUM:
        acc, _, total = _attend(
            q, positions, _start(q, sinks, head), keys, values, column, 0, end, SCALE, True
        )
    out.store([first, head * DIM], (acc / total[:, None]).to(q.dtype))


def _tiling(dim: int) -> tuple[int, int, int, int]:
    """(queries per tile, keys per tile, warps, pipeline stages), fitted on an H200.

    With four warps, two programs share a multiprocessor, and one's softmax overlaps the other's GEMMs.
    """
    return {64: (128, 64, 4, 3), 128: (128, 64, 4, 2), 256: (128, 64, 8, 2)}[dim]


def contiguous_attention(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, scale: float, sinks: Tensor | None = None
) -> None:
    (count, heads, dim), (length, kv_heads, _) = queries.shape, keys.shape
    block_queries, block_keys, warps, stages = _tiling(dim)
    # Past a tensor's end, TMA reads zeros and writes nothing.
    q, o = (TensorDescriptor.from_tensor(part.flatten(1), [block_queries, dim]) for part in (queries, out))
    k, v = (TensorDescriptor.from_tensor(part.flatten(1), [block_keys, dim]) for part in (keys, values))
    _contiguous_attention[(heads, cdiv(count, block_queries))](
        *(q, k, v, o, sinks, length - count, heads // kv_heads, scale * math.log2(math.e)),
        num_warps=warps,
        num_stages=stages,
    )
