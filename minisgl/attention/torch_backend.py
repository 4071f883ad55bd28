"""Plain PyTorch, for any device: rows are batched by length, and read their KV through the page table."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import kv_indices_of, read_kv
from minisgl_kernels.attention.sinks import attend_with_sinks

_GATHERED_TOKENS = 8192  # bounds the copy that one call makes, unless a single row is longer


class TorchBackend(AttentionBackend):
    name = "torch"
    works_in_graphs = False

    def __init__(self, shape: AttentionShape) -> None:
        self.scale = shape.scale

    def scratch_tokens(self, context: int) -> int:
        return max(context, _GATHERED_TOKENS)

    def plan_decode(self, rows: Rows) -> Attend:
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
        self.bags: tuple[Tensor, Tensor, Tensor] | None = None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        # Embedding bags have fast kernels only for float32 on a CPU. Elsewhere the copy costs less.
        in_place = queries.is_cpu and keys.dtype == torch.float32
        return (self._in_place if in_place else self._on_a_copy)(queries, keys, values, sinks)

    def _in_place(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """Each query head is an embedding bag: a weighted sum of the cache's rows, which are never copied."""
        (rows, heads, dim), kv_heads = queries.shape, keys.shape[2]
        if not self.bags:
            vectors = self.kv_indices[:, None] * kv_heads + torch.arange(heads)[:, None] * kv_heads // heads
            bags, size = torch.arange(rows * heads), vectors.shape[-1]
            self.bags = vectors.flatten(), bags * size, bags.repeat_interleave(size)
        vectors, starts, owners = self.bags
        # The gradient of a bag's weights is what we need: each of its vectors times the bag's own.
        scores = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            queries.view(-1, dim) * self.scale, keys.view(-1, dim), vectors, starts, owners, 0
        ).view(rows, heads, -1)
        scores = scores.where(self.visible[:, 0], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(rows, heads)[:, :, None]], dim=2)
        weights = scores.softmax(-1)[:, :, : self.kv_indices.shape[1]].flatten()
        summed = F.embedding_bag(
            vectors, values.view(-1, dim), starts, mode="sum", per_sample_weights=weights
        )
        return summed.view(rows, heads, dim)

    def _on_a_copy(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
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
