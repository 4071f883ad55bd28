"""Causal attention over a paged KV cache, to which the step's own keys and values are already written.

`queries` and `out` are [tokens, heads, head_dim], and the caches [pages, page_size, kv_heads, head_dim]. With
a sliding `window`, a token sees itself and the window - 1 tokens before it.
"""

import torch
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows, kv_indices_of, read_kv
from minisgl_kernels.attention.sinks import attend_with_sinks

_QUERY_BLOCK = 512  # queries per chunk, which bounds the memory of the [queries, context] mask


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rows: PagedRows,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lookahead: Tensor | None = None,
) -> None:
    """Write the attention output of every token of `rows` to `out`.

    `scale` multiplies the scores, and is head_dim ** -0.5 by default. `sinks`, [heads], are scores that join
    each head's softmax unscaled, and have no value. `lookahead`, [tokens], is how many later tokens of its
    row each token sees too, whatever the window: the rest of its image, where images are bidirectional.
    """
    starts, sinks = rows.starts.tolist(), None if sinks is None else sinks[:, None]
    for row, length in enumerate(rows.lengths.tolist()):
        shift = length - starts[row + 1]  # from a token's index in the step to its position
        origin = max(0, starts[row] + shift - window + 1) if window else 0  # no earlier key is seen
        positions, shift = torch.arange(origin, length, device=queries.device), shift - origin
        kv_indices = kv_indices_of(rows.page_table, rows.slots[row], positions, keys.shape[1])
        k, v = (read_kv(cache, kv_indices, queries.dtype).transpose(0, 1)[None] for cache in (keys, values))
        for first in range(starts[row], starts[row + 1], _QUERY_BLOCK):
            last = min(first + _QUERY_BLOCK, starts[row + 1])
            ahead = 0 if lookahead is None else lookahead[first:last, None]
            end = last + shift + (0 if isinstance(ahead, int) else int(ahead.max()))
            seen = slice(max(0, first + shift - window + 1) if window else 0, end)
            distance = positions[first + shift : last + shift, None] - positions[seen]
            visible = (distance >= -ahead) & (distance < (window or length))
            q = queries[first:last].transpose(0, 1)[None]
            attended = attend_with_sinks(q, k[:, :, seen], v[:, :, seen], visible, scale, sinks)
            out[first:last] = attended[0].transpose(0, 1)
