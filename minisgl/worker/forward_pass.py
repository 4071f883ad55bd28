"""The forward pass of one step, from its rows to their logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minisgl.attention.backend import MixerBackend, Rows
from minisgl.core.plan import StepPlan
from minisgl.kvcache.groups import CacheGroup
from minisgl.layers.mixers.mixer import CacheView
from minisgl.layers.norm import Normed
from minisgl.models.decoder import Model
from minisgl.models.vision.inputs import NO_IMAGES, ImageInputs
from minisgl.worker.layout import Columns, StepSize
from minisgl.worker.memory.states import StateCache
from minisgl.worker.slots import SlotTables
from minisgl_kernels.attention.decode import SharedPrefixes
from minisgl_kernels.attention.rows import PagedRows


@dataclass(frozen=True)
class Step:
    """A step's inputs, on the host and on the device alike, so that the host never has to read one back."""

    size: StepSize
    host: Columns[list[int]]
    device: Columns[Tensor]
    in_graph: bool = False


class ForwardPass:
    def __init__(
        self,
        model: Model,
        groups: list[CacheGroup],
        tables: SlotTables,
        backends: list[MixerBackend[Any]],
        logits: Tensor,
        recurrent: StateCache | None,
    ) -> None:
        self.model = model
        self.groups = groups
        self.tables = tables
        self.backends = backends  # each group's
        self.plans_on_device = all(backend.plans_on_device for backend in backends)
        self.recurrent = recurrent
        self.logits = logits  # one buffer for all steps, so that CUDA graphs don't each keep their own
        self.images: ImageInputs = NO_IMAGES  # of the step that was loaded last

    def forward(self, step: Step) -> None:
        self.project(self.hidden_states(step, step.device.sampled_tokens if step.size.prefills else None))

    def project(self, states: Normed) -> Tensor:
        """Computes the logits of `states`, in the shared buffer."""
        logits = self.logits[: len(states.hidden)]
        self.model.head.logits(states, logits)
        return logits

    def hidden_states(self, step: Step, kept: Tensor | None) -> Normed:
        """Runs the model, and returns the final hidden states of the tokens in `kept`, or else of all."""
        tables, size, views = self.tables, step.size, dict[int, CacheView[Any]]()
        for index, group in enumerate(self.groups):
            rows = self._rows(step, index)
            token_ids, positions, kv_indices = self.model.kernels.gather_inputs(
                step.device.tokens, tables.newest, rows.paged, tables.page_size
            )
            attend = self.backends[index].plan(rows, size.decodes, size.prefills)
            views |= dict.fromkeys(group.layers, CacheView(kv_indices, positions, attend))
        if self.recurrent:
            plan = self.recurrent.plan(size, step.device)
            views |= dict.fromkeys(self.recurrent.layers, CacheView(kv_indices, positions, plan))
        return self.model(
            token_ids, self.model.embedding.embed(token_ids), positions, views, kept, self.images
        )

    def prefers_eager(self, plan: StepPlan) -> bool:
        """Whether these prompts are quicker without a CUDA graph. Sliding-window layers never are."""
        pairs = zip(self.groups, self.backends, strict=True)
        return any(backend.prefers_eager(plan) for group, backend in pairs if not group.window)

    def prepare_graph(self, step: Step) -> None:
        """Builds the attention metadata before a graph's replay, if a backend does that on the host."""
        if not self.plans_on_device:
            for index, backend in enumerate(self.backends):
                backend.prepare_graph(self._rows(step, index), step.size.decodes)

    def _rows(self, step: Step, group: int) -> Rows:
        """All the step's rows, with one cache group's page table."""
        host, device, (window, layers, table, _) = step.host, step.device, self.groups[group]
        paged = PagedRows(self.tables.page_tables[table], device.slots, device.lengths, device.starts)
        shared = None
        if step.size.shares_prefixes:
            shared = SharedPrefixes(device.shared_lengths, device.shared_members, device.shared_starts)
        page_size = self.tables.page_size
        ahead = self.images.lookahead if self.model.spec.sees_ahead(layers[0]) else None
        return Rows(paged, host.lengths, host.starts, page_size, window, group, step.in_graph, shared, ahead)
