"""The batch metadata that attention kernels take: which tokens each sequence has in a step, and its pages."""

from typing import NamedTuple

import torch
from torch import Tensor


class PagedRows(NamedTuple):
    """A step's sequences, one row each. A row's query tokens are the last ones of its sequence so far.

    All tensors are int32. A slot is a running request's index in the page table.
    """

    page_table: Tensor  # [slots, pages]
    slots: Tensor  # [rows]: each row's index in the page table
    lengths: Tensor  # [rows]: sequence lengths, including this step's tokens
    starts: Tensor  # [rows + 1]: cumulative query lengths; row r has tokens starts[r] up to starts[r + 1]


def kv_indices_of(page_table: Tensor, slots: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Return the KV indices of `positions`: their indices in the cache with its page dimension flattened."""
    return page_table[slots, positions // page_size] * page_size + positions % page_size


def read_kv(cache: Tensor, kv_indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Gather the cache's entries at these KV indices, converted to `dtype` (the cache may be FP8)."""
    return cache.flatten(0, 1).index_select(0, kv_indices).to(dtype)


def gather_inputs(
    tokens: Tensor, newest: Tensor, rows: PagedRows, page_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the step's token ids, positions and KV indices (slot mapping), each [tokens].

    A negative entry of `tokens` is a placeholder for the token that its slot sampled last, which is read from
    `newest`, [slots]. A row of length 0 is padding: all its tokens get position 0.
    """
    counts = rows.starts.diff()
    slots = rows.slots.repeat_interleave(counts)
    shifts = (rows.lengths - rows.starts[1:]).repeat_interleave(counts)
    positions = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device).add(shifts).clamp(min=0)
    token_ids = torch.where(tokens < 0, newest[slots], tokens)
    return token_ids, positions, kv_indices_of(rows.page_table, slots, positions, page_size)
