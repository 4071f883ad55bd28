"""The batch-invariant form of prefill.py, for deterministic mode."""

import torch
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows, kv_indices_of, read_kv
from minisgl_kernels.attention.sinks import attend_with_sinks


def invariant_prefill_attention(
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
    """A token has the same bits however the step is batched or the prompt chunked.

    It attends for one token at a time, so that a call's shapes depend on the token's position alone.
    """
    grouped, starts = queries.unflatten(1, (keys.shape[2], -1)), rows.starts.tolist()
    sinks = None if sinks is None else sinks.view(grouped.shape[1:3])
    for row, length in enumerate(rows.lengths.tolist()):
        positions = torch.arange(length, device=queries.device)
        kv_indices = kv_indices_of(rows.page_table, rows.slots[row], positions, keys.shape[1])
        k, v = (read_kv(cache, kv_indices, queries.dtype).transpose(0, 1)[None] for cache in (keys, values))
        for token in range(starts[row], starts[row + 1]):
            end = length - (starts[row + 1] - 1 - token)
            ahead = 0 if lookahead is None else int(lookahead[token])
            seen = slice(max(0, end - window) if window else 0, end + ahead)
            attended = attend_with_sinks(
                grouped[token, None].clone(), k[:, :, seen], v[:, :, seen], None, scale, sinks
            )
            out[token] = attended.flatten(0, 2)
