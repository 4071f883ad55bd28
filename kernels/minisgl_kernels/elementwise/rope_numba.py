"""The CPU's twin of `rotate_and_cache`, for the usual layer. PyTorch's version takes the rarer options."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from minisgl_kernels.cpu_numba import array, floats, jit, kernel, narrow, normalise, widen
from minisgl_kernels.elementwise import rope

_FEW_TOKENS = 8  # fewer take less time than waking the other threads


@jit
def _rotate_tokens(
    tokens: range,
    qkv: np.ndarray,
    cos_sin: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    kv_indices: np.ndarray,
    q_norm: np.ndarray,
    k_norm: np.ndarray,
    eps: float,
    queries: np.ndarray,
) -> None:
    (_, page_size, kv_heads, dim), heads, half = keys.shape, queries.shape[1], cos_sin.shape[2]
    vector = np.empty(dim, np.float32)
    for token in tokens:
        page, offset = divmod(kv_indices[token], page_size)
        for head in range(heads + 2 * kv_heads):
            source = qkv[token, head * dim :]
            for i in range(dim):
                vector[i] = widen(source[i])
            if head < heads + kv_heads:
                if len(gains := q_norm if head < heads else k_norm):
                    normalise(vector, gains, eps)
                cos, sin, upper = cos_sin[token, 0], cos_sin[token, 1], vector[half:]
                for i in range(half):
                    first, second = vector[i], upper[i]
                    vector[i], upper[i] = first * cos[i] - second * sin[i], second * cos[i] + first * sin[i]
                target = queries[token, head] if head < heads else keys[page, offset, head - heads]
            else:
                target = values[page, offset, head - heads - kv_heads]
            for i in range(dim):
                target[i] = narrow(vector[i], target)


@kernel
def _rotate_and_cache(threads: int, arguments: Any) -> None:
    count = len(arguments[0])
    if count < _FEW_TOKENS:
        _rotate_tokens(range(count), *arguments)
    else:
        for thread in prange(threads):
            _rotate_tokens(range(count * thread // threads, count * (thread + 1) // threads), *arguments)


def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    keys: Tensor,
    values: Tensor,
    kv_indices: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    means: Tensor | None = None,
    adjacent: bool = False,
    scales: Tensor | None = None,
    kv_projections: int = 2,
    value_norm: bool = False,
    query_scaling: Any = None,
) -> Tensor:
    has_options = means is not None or scales is not None or adjacent or value_norm or query_scaling
    if has_options or cos_sin is None or kv_projections != 2:
        given = qkv, cos_sin, keys, values, kv_indices, q_norm, k_norm, eps, means, adjacent, scales
        return rope.rotate_and_cache(*given, kv_projections, value_norm, query_scaling)
    (tokens, width), (_, _, kv_heads, dim) = qkv.shape, keys.shape
    queries = qkv.new_empty(tokens, width // dim - 2 * kv_heads, dim)
    caches, norms = (
        (array(keys), array(values), kv_indices.numpy()),
        (floats(q_norm), floats(k_norm), float(eps)),
    )
    _rotate_and_cache((array(qkv.contiguous()), cos_sin.numpy(), *caches, *norms, array(queries)))
    return queries
