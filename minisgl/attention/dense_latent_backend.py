"""The `MixerBackend` of latent attention without an indexer. It chooses a form for each row.

Decodes and short chunks take the absorbed form, which plans on the device and so can be in a CUDA graph. Long
chunks take the expanded form, whose number of launches depends on their contexts.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from minisgl.attention.backend import DenseLatentShape, Rows
from minisgl.attention.backend_pair import select_rows
from minisgl.attention.latent_backend import LatentKernels
from minisgl.core.plan import StepPlan
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.card import card_of
from minisgl_kernels.latent.absorbed import SLICE_KEYS, KVSplits
from minisgl_kernels.latent.expanded import ContextSlice, slice_contexts
from minisgl_kernels.latent.softmax import MAX_SCORES
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.latent.tiling import MAX_QUERIES, MAX_SPLITS, absorbed_tiling, num_kv_splits
from minisgl_kernels.selection import Kernels

_SLICE_NUMBERS_GPU, _SLICE_NUMBERS_CPU = 2**27, 2**23  # the most that a slice of expanded context holds
# What the expanded form must save in a layer, in multiply-adds, to be worth the launches of a step without a
# graph: about a quarter of a millisecond on an H100, by estimate.
_WORTH_A_GRAPH = 2**35


@dataclass
class DenseLatentPlan:
    """One step's attention, for every layer."""

    kernels: Kernels
    page_size: int
    absorbed: list[tuple[PagedRows, KVSplits]] = field(default_factory=list)
    absorbed_tokens: int = 0  # no later token takes the absorbed form
    slices: list[ContextSlice] = field(default_factory=list)

    def __call__(self, queries: Tensor, cache: LatentCache, kv_up: Tensor, scale: float) -> Tensor:
        """From [tokens, heads, head_dim], with the rotary part last, to [tokens, heads, value_dim].

        `kv_up` is [heads x (key part + value_dim), rank]: each head's up-projections of the latent.
        """
        (tokens, heads, head_dim), count = queries.shape, self.absorbed_tokens
        nope, by_head = head_dim - cache.rotary_keys.shape[1], kv_up.unflatten(0, (heads, -1))
        out = queries.new_empty(tokens, heads, by_head.shape[1] - nope)
        if self.absorbed:
            absorbed = torch.bmm(queries[:count, :, :nope].transpose(0, 1), by_head[:, :nope])
            attended = torch.empty_like(absorbed)
            for rows, splits in self.absorbed:
                self.kernels.absorbed_attention(
                    absorbed, queries[..., nope:], cache, attended, rows, self.page_size, splits, scale
                )
            torch.bmm(attended, by_head[:, nope:].mT, out=out[:count].transpose(0, 1))
        if self.slices:
            self.kernels.expanded_attention(queries, cache, kv_up, out, self.slices, self.page_size, scale)
        return out


class DenseLatentBackend(LatentKernels[DenseLatentPlan]):
    def __init__(self, shape: DenseLatentShape, page_size: int) -> None:
        super().__init__(shape, page_size)
        self.shape, self.card, spec = shape, card_of(shape.device), shape.spec
        up_size = spec.head_dim - spec.rope.size + spec.value_dim
        # A head's multiply-adds: what the expanded form saves on a query and a key, and spends on a key.
        self.saving, self.cost = 2 * spec.kv_rank - up_size, spec.kv_rank * up_size
        self.key_width = shape.heads * (up_size + spec.rope.size) + spec.kv_rank
        most_keys = (_SLICE_NUMBERS_CPU if self.on_cpu else _SLICE_NUMBERS_GPU) // self.key_width
        self.slice_keys = 1 << max(most_keys.bit_length() - 1, 0)
        # A shorter chunk never gains. With half as much again, the gain also pays for the memory traffic.
        self.long_chunk = 3 * self.cost // (2 * self.saving) + 1 if self.saving > 0 else 2**31 - 1

    def plan(self, rows: Rows, num_decodes: int, num_prefills: int) -> DenseLatentPlan:
        plan, prefills = (
            DenseLatentPlan(self.kernels, self.page_size),
            select_rows(rows, num_decodes, num_prefills),
        )
        if num_decodes:
            plan.absorbed.append(self._split(select_rows(rows, 0, num_decodes).paged, num_decodes, True))
        counts = [end - start for start, end in zip(prefills.starts, prefills.starts[1:], strict=False)]
        is_long = [count >= self.long_chunk and not rows.in_graph for count in counts]
        paged, plan.absorbed_tokens = prefills.paged, rows.starts[-1]
        if any(is_long):
            # Each form sees the other's rows as empty.
            long_lengths = paged.lengths * (paged.starts.diff() >= self.long_chunk)
            lengths = [length * long for length, long in zip(prefills.lengths, is_long, strict=True)]
            long_rows = paged._replace(lengths=long_lengths)
            plan.slices = slice_contexts(long_rows, lengths, prefills.starts, self.slice_keys)
            paged = paged._replace(lengths=paged.lengths - long_lengths)
            short_ends = (end for end, long in zip(prefills.starts[1:], is_long, strict=True) if not long)
            plan.absorbed_tokens = max(short_ends, default=prefills.starts[0])
        if not all(is_long):
            plan.absorbed.append(self._split(paged, plan.absorbed_tokens, False))
        return plan

    def _split(self, rows: PagedRows, max_tokens: int, decoding: bool) -> tuple[PagedRows, KVSplits]:
        heads = self.shape.heads
        tiling = absorbed_tiling(heads, decoding, self.shape.dtype.itemsize, self.card)
        return rows, self.kernels.split_latent_rows(rows, heads, max_tokens, tiling, num_kv_splits(self.card))

    def prefers_eager(self, step: StepPlan) -> bool:
        saved = sum(
            count * (length - count // 2) * self.saving - (length - count) * self.cost
            for count, length in zip(step.counts, step.lengths, strict=True)
            if count >= self.long_chunk
        )
        return saved * self.shape.heads > _WORTH_A_GRAPH

    def scratch_tokens(self, context: int) -> int:
        return 0

    def workspace_bytes(self, context: int) -> int:
        spec, expanded = self.shape.spec, self.slice_keys * self.key_width
        if self.on_cpu:  # a slice in either form, its copies in float32, and the scores with theirs
            return 4 * (3 * expanded + 2 * SLICE_KEYS * (spec.kv_rank + spec.rope.size) + 2 * MAX_SCORES)
        partial_results = 2 * MAX_SPLITS * MAX_QUERIES * (spec.kv_rank + 1)
        return expanded * self.shape.dtype.itemsize + 4 * partial_results
