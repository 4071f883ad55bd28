"""Causal attention for one sequence, whose keys and values have been gathered from their pages."""

import torch
from torch import Tensor

from minisgl_kernels.attention.sinks import attend_with_sinks


def contiguous_attention(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, scale: float, sinks: Tensor | None = None
) -> None:
    """`queries` and `out`, [tokens, heads, head_dim], are the sequence's last tokens.

    `keys` and `values` are [length, kv_heads, head_dim]. `scale` and `sinks` are as in prefill.py.
    """
    visible = queries.new_ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    attended = attend_with_sinks(q, k, v, visible, scale, None if sinks is None else sinks[:, None])
    out.copy_(attended[0].transpose(0, 1))
