"""Decode attention: each row has one query token, and these rows come first in the step.

Shapes are as in prefill.py. Two techniques keep the GPU busy:

Split-KV: all rows' keys are laid end to end in tiles of KEY_TILE and cut into equal splits, one per program
and KV head. So the work is balanced whatever the rows' lengths, and a split may span several rows.

Cascade attention: a prefix that several rows share is left out of the splits, and read once for all of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.cdiv import cdiv

KEY_TILE = 64


class SharedPrefixes(NamedTuple):
    """The groups of rows that share a KV prefix, for cascade attention. All tensors are int32."""

    lengths: Tensor  # [rows]: the prefix's length, a multiple of KEY_TILE below the row's; 0 if in no group
    members: Tensor  # [rows]: row numbers, group after group
    starts: Tensor  # [groups + 1]: each group's offset in `members`


class Schedule(NamedTuple):
    """How a step's keys are divided among the KV splits. All tensors are int32."""

    first_keys: Tensor  # [rows]: the row's first key after its cascade prefix, or inside its window
    tile_starts: Tensor  # [rows + 1]: cumulative number of key tiles
    first_rows: Tensor  # [splits]: the row in which each split begins


def schedule_decode(
    lengths: Tensor, shared_lengths: Tensor | None, window: int | None, num_splits: int
) -> Schedule:
    """Divide the rows' keys into `num_splits` equal splits. Runs once per step for each cache group.

    `lengths` and `shared_lengths` (each row's cascade prefix) are [rows]. Rows of length 0 are padding, and
    come last.
    """
    first_keys = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
    first_keys = first_keys if shared_lengths is None else shared_lengths.clone()
    ends = cdiv(lengths - first_keys, KEY_TILE).cumsum(0, dtype=torch.int32)
    firsts = torch.arange(num_splits, dtype=torch.int32, device=lengths.device) * cdiv(ends[-1], num_splits)
    first_rows = torch.searchsorted(ends, firsts, right=True, out_int32=True)
    return Schedule(first_keys, torch.nn.functional.pad(ends, (1, 0)), first_rows)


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
    """Write each decode row's attention output to `out`.

    `schedule` and `shared` change only how the work is divided, so the PyTorch version ignores them. `shared`
    must be None if there is a sliding window.
    """
    prefill_attention(queries, keys, values, out, rows, window, scale, sinks)
