"""The indexer of DeepSeek sparse attention (DSA), which picks the top-k keys that each token attends to."""

import torch
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows, kv_indices_of

SCRATCH_SCORES = 2**26  # tokens are scored in chunks, so that at most this many scores exist at once


def choose_keys(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    rows: PagedRows,
    positions: Tensor,
    top: int,
    longest: int,
) -> Tensor:
    """Return the KV indices of each token's `top` highest-scoring keys, [tokens, top].

    A token at position p has only p + 1 keys, and the entries after those are undefined. A key's score is the
    sum over heads of weight x ReLU(query . key).

    `queries` is [tokens, heads, size], `head_weights` [tokens, heads], `keys` [pages, page_size, size] and
    `positions` [tokens]. `longest` is an upper bound on the rows' lengths.
    """
    chosen = positions.new_zeros(len(queries), top)
    starts = rows.starts.tolist()
    for row, length in enumerate(rows.lengths.tolist()):
        places = torch.arange(max(length, 1), device=queries.device)
        kv_indices = kv_indices_of(rows.page_table, rows.slots[row], places, keys.shape[1])
        row_keys = keys.flatten(0, 1)[kv_indices].float()
        step = max(1, SCRATCH_SCORES // 2 // (queries.shape[1] * len(places)))
        for first in range(starts[row], starts[row + 1], step):
            tokens = slice(first, min(first + step, starts[row + 1]))
            scores = head_weights[tokens, None].float() @ (queries[tokens].float() @ row_keys.T).relu_()
            scores = scores[:, 0].where(places <= positions[tokens, None], -torch.inf)
            best = scores.sort(descending=True, stable=True).indices[:, :top]
            chosen[tokens, : best.shape[1]] = kv_indices[best]
    return chosen
