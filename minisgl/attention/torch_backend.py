"""Plain PyTorch, for any device: rows are batched by length. A CPU decodes in a compiled kernel if it can."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import kv_indices_of, read_kv
from minisgl_kernels.attention.sinks import attend_with_sinks

_GATHERED_TOKENS = 8192  # bounds the copy that one call makes, unless a single row is longer


class TorchBackend(AttentionBackend):
    name = "torch"

    def __init__(self, shape: AttentionShape) -> None:
        self.scale, self.kernels = shape.scale, shape.kernels
        self.works_in_graphs = shape.kernels.decodes_on_cpu

    def scratch_tokens(self, context: int) -> int:
        return max(context, _GATHERED_TOKENS)

    def plan_decode(self, rows: Rows) -> Attend:
        if self.kernels.decodes_on_cpu:
            decode = self.kernels.decode_attention
            return partial(decode, rows=rows.paged, window=rows.window, schedule=None, scale=self.scale)
        seen = [min(length, rows.window or length) for length in rows.lengths]
        groups = [_DecodeGroup(rows, members, seen[members[0]], self.scale) for members in _by_length(seen)]

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            for group in groups:
                attended = group.attend(queries.index_select(0, group.members), keys, values, sinks)
                out.index_copy_(0, group.members, attended)

        return attend

    def plan_prefill(self, rows: Rows) -> Attend:
        return partial(
            prefill_attention, rows=rows.paged, window=rows.window, scale=self.scale, lookahead=rows.lookahead
        )


class _DecodeGroup:
    """Rows of like length, padded to the longest and served by one call."""

    def __init__(self, rows: Rows, members: list[int], num_keys: int, scale: float) -> None:
        device, self.scale = rows.paged.slots.device, scale
        self.members = torch.tensor(members, device=device)
        # Newest first. Padding reads position 0, whose values are finite.
        ages = torch.arange(num_keys, device=device)
        positions = rows.paged.lengths[self.members, None] - 1 - ages
        self.visible = (positions >= 0)[:, None, None]
        slots = rows.paged.slots[self.members, None]
        self.kv_indices = kv_indices_of(rows.paged.page_table, slots, positions.clamp(min=0), rows.page_size)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        kv_indices = self.kv_indices
        k, v = (
            read_kv(cache, kv_indices.flatten(), queries.dtype).unflatten(0, kv_indices.shape).transpose(1, 2)
            for cache in (keys, values)
        )
        # The query heads of a KV group stand where a sequence's tokens would, and so share its keys.
        grouped = queries.unflatten(1, (keys.shape[2], -1))
        sinks = None if sinks is None else sinks.view(grouped.shape[1:3])
        return attend_with_sinks(grouped, k, v, self.visible, self.scale, sinks).flatten(1, 2)


def _by_length(lengths: list[int]) -> Iterator[list[int]]:
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while longest_first:
        count = max(1, _GATHERED_TOKENS // lengths[longest_first[0]])
        yield longest_first[:count]
        longest_first = longest_first[count:]
