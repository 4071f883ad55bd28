"""The expanded form: cached latents become each head's keys and values, a slice of the context at a time.

A query then costs about a third of the absorbed form's arithmetic, which repays the expansion in a long
chunk. The rows' contexts are laid end to end before they are sliced, so that short ones share a slice.
"""

import bisect
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows, kv_indices_of
from minisgl_kernels.latent.softmax import attend_to_slice
from minisgl_kernels.latent.sparse import LatentCache


class ContextSlice(NamedTuple):
    rows: PagedRows  # from the first that has keys in the slice to the last
    offsets: Tensor  # [rows]: where each row's context begins, among all the contexts
    first: int  # where the slice begins among them
    size: int
    num_tokens: int  # of the rows


def slice_contexts(rows: PagedRows, lengths: list[int], starts: list[int], size: int) -> list[ContextSlice]:
    """Cut the rows' contexts into slices of `size` keys. `lengths` and `starts` are the host's copies."""
    ends, offsets = list(itertools.accumulate(lengths)), rows.lengths.cumsum(0).int() - rows.lengths
    slices = []
    for first in range(0, ends[-1], size):
        last = min(first + size, ends[-1])
        low, high = bisect.bisect_right(ends, first), bisect.bisect_left(ends, last) + 1
        some = PagedRows(
            rows.page_table, rows.slots[low:high], rows.lengths[low:high], rows.starts[low : high + 1]
        )
        slices.append(ContextSlice(some, offsets[low:high], first, last - first, starts[high] - starts[low]))
    return slices


def expanded_attention(
    queries: Tensor,
    cache: LatentCache,
    kv_up: Tensor,
    out: Tensor,
    slices: list[ContextSlice],
    page_size: int,
    scale: float,
) -> None:
    """Write the attention output of the slices' rows to `out`. Rows of length 0 are left alone.

    `queries` is [tokens, heads, head_dim], with the rotary part last, and `out` [tokens, heads, value_dim].
    `kv_up` is [heads x (key part + value_dim), rank].
    """
    heads, value_dim = out.shape[1:]
    attended = torch.zeros_like(out, dtype=torch.float32).transpose(0, 1)
    lse = torch.full_like(attended[..., :1], -torch.inf)
    for rows, offsets, first, size, _ in slices:
        starts = rows.starts.tolist()
        for row, (length, offset) in enumerate(zip(rows.lengths.tolist(), offsets.tolist(), strict=True)):
            if not length:
                continue
            begin, end = max(first - offset, 0), min(first + size - offset, length)
            positions = torch.arange(begin, end, device=queries.device)
            kv_indices = kv_indices_of(rows.page_table, rows.slots[row], positions, page_size)
            latents = cache.latents[kv_indices].to(kv_up.dtype) * cache.norm_weight
            expanded = (latents @ kv_up.T).view(end - begin, heads, -1).transpose(0, 1)
            rotary_keys = cache.rotary_keys[kv_indices].expand(heads, -1, -1)
            keys = torch.cat([expanded[..., :-value_dim], rotary_keys], 2).float()
            values, tokens = expanded[..., -value_dim:].float(), slice(starts[row], starts[row + 1])
            q = queries[tokens].transpose(0, 1).float() * scale
            attend_to_slice(q, keys, values, length - q.shape[1] - begin, attended[:, tokens], lse[:, tokens])
            if end == length:
                out[tokens] = attended[:, tokens].transpose(0, 1)
