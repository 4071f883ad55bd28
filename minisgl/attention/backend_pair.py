"""Ordinary attention's `MixerBackend`: it sends prefill rows to one backend, and decode rows to another."""

from dataclasses import replace

from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, MixerBackend, Rows
from minisgl.core.plan import StepPlan
from minisgl_kernels.attention.decode import SharedPrefixes
from minisgl_kernels.attention.rows import PagedRows


class BackendPair(MixerBackend[Attend]):
    def __init__(
        self,
        prefill: AttentionBackend,
        decode: AttentionBackend,
        page_size: int,
        bidirectional: AttentionBackend,
    ) -> None:
        """`bidirectional` stands in for `prefill` where rows have a `lookahead`, which no library takes."""
        self.prefill, self.decode, self.page_size = prefill, decode, page_size
        self.bidirectional = bidirectional
        self.name = f"{prefill.name},{decode.name}"
        self.works_in_graphs = decode.works_in_graphs
        self.plans_on_device = prefill.plans_on_device and decode.plans_on_device

    def can_read(self, page_size: int) -> bool:
        for_prefill = self.prefill.page_size_for(page_size, decoding=False)
        return for_prefill == self.decode.page_size_for(page_size, decoding=True) == page_size

    def plan(self, rows: Rows, num_decodes: int, num_prefills: int) -> Attend:
        attends = []
        if num_decodes:
            attends.append(self.decode.plan_decode(select_rows(rows, 0, num_decodes, rows.shared)))
        if num_prefills:
            prefill = self.prefill if rows.lookahead is None else self.bidirectional
            attends.append(prefill.plan_prefill(select_rows(rows, num_decodes, num_prefills)))

        def attend_both(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            for attend in attends:
                attend(queries, keys, values, out, sinks=sinks)

        return attends[0] if len(attends) == 1 else attend_both

    def prepare_graph(self, rows: Rows, num_decodes: int) -> None:
        if not self.decode.plans_on_device:
            self.decode.prepare_graph(select_rows(rows, 0, num_decodes, rows.shared))

    def prefers_eager(self, step: StepPlan) -> bool:
        return self.prefill.prefers_eager(step)

    def scratch_tokens(self, context: int) -> int:
        return max(self.prefill.scratch_tokens(context), self.decode.scratch_tokens(context))


def select_rows(rows: Rows, first: int, count: int, shared: SharedPrefixes | None = None) -> Rows:
    """Views of `count` rows, from `first` on."""
    kept, edges = slice(first, first + count), slice(first, first + count + 1)
    table, slots, lengths, starts = rows.paged
    paged = PagedRows(table, slots[kept], lengths[kept], starts[edges])
    return replace(rows, paged=paged, lengths=rows.lengths[kept], starts=rows.starts[edges], shared=shared)
