"""The forward pass of one step, from its rows to their logits."""

from dataclasses import dataclass

from torch import Tensor

from minisgl.attention.backend import Rows
from minisgl.attention.selection import Backends
from minisgl.layers.batch import Batch
from minisgl.layers.norm import Normed
from minisgl.models.decoder import Decoder
from minisgl.worker.layout import Columns, StepSize
from minisgl.worker.slots import SlotTables
from minisgl_kernels.decode import SharedPrefixes
from minisgl_kernels.rows import PagedRows, gather_inputs


@dataclass(frozen=True)
class Step:
    """The same columns on both sides, so that the host never has to read one back."""

    size: StepSize
    host: Columns[list[int]]
    device: Columns[Tensor]
    in_graph: bool = False


class Runner:
    def __init__(self, model: Decoder, tables: SlotTables, backends: Backends, logits: Tensor) -> None:
        self.model = model
        self.tables = tables
        self.backends = backends
        self.logits = logits  # every step's go here, so that graphs don't each keep their own

    def forward(self, step: Step) -> None:
        self.project(self.states(step, step.device.sampled_tokens if step.size.prefills else None))

    def project(self, states: Normed) -> Tensor:
        logits = self.logits[: len(states.hidden)]
        self.model.head.logits(states, logits)
        return logits

    def states(self, step: Step, kept: Tensor | None) -> Normed:
        """The last layer's, for the tokens in `kept` or else for all."""
        size, columns, tables = step.size, step.device, self.tables
        rows = PagedRows(tables.page_table, columns.slots, columns.lengths, columns.starts)
        inputs = gather_inputs(columns.tokens, tables.newest, rows, tables.page_size)
        attends = []
        if size.decodes:
            attends.append(self.backends.decode.plan_decode(self.decode_rows(step)))
        if size.prefills:
            attends.append(self.backends.prefill.plan_prefill(self._rows(step, size.decodes, size.prefills)))
        return self.model(Batch(*inputs, attends, kept))

    def decode_rows(self, step: Step) -> Rows:
        columns = step.device
        shared = SharedPrefixes(columns.shared_lengths, columns.shared_members, columns.shared_starts)
        return self._rows(step, 0, step.size.decodes, shared if step.size.shares_prefixes else None)

    def _rows(self, step: Step, first: int, count: int, shared: SharedPrefixes | None = None) -> Rows:
        rows, edges = slice(first, first + count), slice(first, first + count + 1)
        host, device, tables = step.host, step.device, self.tables
        paged = PagedRows(tables.page_table, device.slots[rows], device.lengths[rows], device.starts[edges])
        return Rows(paged, host.lengths[rows], host.starts[edges], tables.page_size, step.in_graph, shared)
