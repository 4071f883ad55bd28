"""The CPU's twin of `decode_attention`. It reads the cache in place, and a thread takes whole heads."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numba import prange
from torch import Tensor

from minisgl_kernels.attention.decode import Schedule, SharedPrefixes
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.cpu_numba import array, exp, floats, jit, kernel, narrow, widen


@jit
def _find_kv_indices(pages: np.ndarray, first: int, end: int, page_size: int) -> np.ndarray:
    kv_indices = np.empty(end - first, np.uint64)
    for page in range(first // page_size, (end - 1) // page_size + 1):
        start = page * page_size
        for position in range(max(first, start), min(end, start + page_size)):
            kv_indices[position - first] = pages[page] * page_size + position - start
    return kv_indices


@jit
def _softmax(scores: np.ndarray, sink: float) -> None:
    best, total = np.float32(sink), np.float32(0)
    for score in scores:
        best = max(best, score)
    for key in range(len(scores)):
        scores[key] = exp(scores[key] - best)
        total += scores[key]
    scores *= 1 / (total + exp(np.float32(sink - best)))


@functools.cache
def _kernel_for(dim: int) -> Callable[..., None]:
    """With the head's size as a constant, the innermost loops unroll."""

    def decode(
        threads: int,
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        out: np.ndarray,
        page_table: np.ndarray,
        slots: np.ndarray,
        lengths: np.ndarray,
        window: int,
        scale: float,
        sinks: np.ndarray,
    ) -> None:
        (_, page_size, kv_heads, _), heads, rows = keys.shape, queries.shape[1], len(slots)
        all_keys, all_values = keys.reshape(-1, kv_heads, dim), values.reshape(-1, kv_heads, dim)
        # Threads take turns at rows, and divide a row's heads only so that all have equal work.
        parts = min(heads, threads // math.gcd(threads, rows))
        for thread in prange(threads):
            for task in range(thread, rows * parts, threads):
                row, part = task // parts, task % parts
                low, high, end = heads * part // parts, heads * (part + 1) // parts, lengths[row]
                kv_indices = _find_kv_indices(page_table[slots[row]], max(0, end - window), end, page_size)
                kv_head = np.empty(high - low, np.uint64)
                scores = np.empty((high - low, len(kv_indices)), np.float32)
                q, summed = np.empty((high - low, dim), np.float32), np.empty((high - low, dim), np.float32)
                for head in range(high - low):
                    kv_head[head] = (low + head) * kv_heads // heads
                    for i in range(dim):
                        q[head, i], summed[head, i] = widen(queries[row, low + head, i]) * scale, 0
                for key, at in enumerate(kv_indices):
                    for head, own in enumerate(kv_head):
                        score = np.float32(0)
                        for i in range(dim):
                            score += q[head, i] * widen(all_keys[at, own, i])
                        scores[head, key] = score
                for head in range(high - low):
                    _softmax(scores[head], sinks[low + head] if len(sinks) else -np.inf)
                for key, at in enumerate(kv_indices):
                    for head, own in enumerate(kv_head):
                        weight = scores[head, key]
                        for i in range(dim):
                            summed[head, i] += weight * widen(all_values[at, own, i])
                for head in range(high - low):
                    for i in range(dim):
                        out[row, low + head, i] = narrow(summed[head, i], out)

    return kernel(decode)


def decode_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rows: PagedRows,
    window: int | None,
    schedule: Schedule | None,
    shared: SharedPrefixes | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    _kernel_for(queries.shape[2])(
        *(array(queries), array(keys), array(values), array(out)),
        *(rows.page_table.numpy(), rows.slots.numpy(), rows.lengths.numpy()),
        *(window or 2**31, scale or queries.shape[2] ** -0.5, floats(sinks)),
    )
