"""Plain PyTorch, for any device: gather the rows' KV from their pages, then attend."""

import inspect
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, Rows
from minisgl_kernels.prefill import prefill_attention
from minisgl_kernels.rows import cells_of

_GATHERED_TOKENS = 8192  # bounds the copy that one call makes, unless a single row is longer


class TorchBackend(AttentionBackend):
    name = "torch"
    works_in_graphs = False

    def scratch_tokens(self, context: int) -> int:
        return max(context, _GATHERED_TOKENS)

    def plan_decode(self, rows: Rows) -> Attend:
        groups = [_DecodeGroup(rows, members) for members in _by_length(rows.lengths)]

        def attend(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, *, window: int | None) -> None:
            for group in groups:
                out[group.members] = group.attend(queries[group.members], keys, values, window)

        return attend

    def plan_prefill(self, rows: Rows) -> Attend:
        return partial(inspect.unwrap(prefill_attention), rows=rows.paged)


class _DecodeGroup:
    """Rows of like length, padded to the longest and served by one call."""

    def __init__(self, rows: Rows, members: list[int]) -> None:
        device = rows.paged.slots.device
        self.members = torch.tensor(members, device=device)
        # Newest first, so that a window is a slice. Padding reads position 0, whose values are finite.
        ages = torch.arange(rows.lengths[members[0]], device=device)
        positions = rows.paged.lengths[self.members, None] - 1 - ages
        self.visible = (positions >= 0)[:, None, None]
        slots = rows.paged.slots[self.members, None]
        self.cells = cells_of(rows.paged.page_table, slots, positions.clamp(min=0), rows.page_size)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        cells = self.cells[:, :window]
        k, v = (
            cache.flatten(0, 1).index_select(0, cells.flatten()).unflatten(0, cells.shape).transpose(1, 2)
            for cache in (keys, values)
        )
        # The query heads of a KV group stand where a sequence's tokens would, and so share its keys.
        grouped = queries.unflatten(1, (keys.shape[2], -1))
        return F.scaled_dot_product_attention(grouped, k, v, self.visible[..., :window]).flatten(1, 2)


def _by_length(lengths: list[int]) -> Iterator[list[int]]:
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while longest_first:
        count = max(1, _GATHERED_TOKENS // lengths[longest_first[0]])
        yield longest_first[:count]
        longest_first = longest_first[count:]
