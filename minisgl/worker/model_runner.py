"""A model on its device, with its KV cache and CUDA graphs. A worker has a second for a draft model."""

import torch
from torch import Tensor

from minisgl.checkpoint.loader import fill_at_random, load_weights
from minisgl.core.plan import Capacity, StepPlan
from minisgl.kvcache.groups import CacheGroup
from minisgl.models.decoder import Decoder
from minisgl.worker.device import upload
from minisgl.worker.forward_pass import ForwardPass, Step
from minisgl.worker.graphs import StepGraph, StepGraphs, graph_sizes
from minisgl.worker.layout import StepSize, lay_out, pack, unpack
from minisgl.worker.model_setup import ModelSetup
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables
from minisgl.worker.states import StateCache


class ModelRunner:
    def __init__(
        self, setup: ModelSetup, capacity: Capacity, tables: SlotTables, sampler: Sampler, logits: Tensor
    ) -> None:
        spec, files, runtime, backend, groups = self.setup = setup
        self.model = model = Decoder(spec, runtime)
        if files:
            load_weights(model, files)
        else:
            fill_at_random(model, runtime.device)
        torch.cuda.empty_cache()  # frees the temporaries of quantising
        _allocate_cache(model, groups, capacity, runtime.device)
        self.recurrent = StateCache(model.mixers, capacity, runtime.device) if capacity.num_states else None
        self.forward_pass = ForwardPass(model, groups, tables, backend, logits, self.recurrent)
        self.sampler = sampler
        self.graphs = StepGraphs(self.forward_pass, sampler, [])

    def capture(self, capacity: Capacity, max_rows: int) -> None:
        spec, _, runtime, backend, _ = self.setup
        capturable = backend.works_in_graphs and (runtime.kernels.fused_moe or not spec.has_experts)
        sizes = graph_sizes(capacity, max_rows if capturable else 0, backend.plans_on_device)
        self.graphs = StepGraphs(
            self.forward_pass, self.sampler, sizes, in_parts=bool(capacity.max_draft_tokens)
        )

    def load(self, plan: StepPlan) -> tuple[Step, StepGraph | None]:
        """Copies the plan's inputs to the device: into a CUDA graph's buffers, if one is large enough."""
        size = StepSize.of(plan)
        if self.recurrent:
            self.recurrent.prepare(plan)
        if graph := None if plan.scored else self.graphs.find(size):
            return graph.load(plan), graph
        host = lay_out(plan, size, self.forward_pass.tables.spare_slot)
        return Step(size, host, unpack(upload(pack(host), self.forward_pass.logits.device), host)), None

    def forward(self, step: Step, graph: StepGraph | None) -> None:
        if graph:
            graph.forward()
        else:
            self.forward_pass.forward(step)


def _allocate_cache(
    model: Decoder, groups: list[CacheGroup], capacity: Capacity, device: torch.device
) -> None:
    """Gives each mixer the buffers that it declares.

    Groups with page tables of their own never hold the same page, so their n-th layers share buffers.
    """
    # On a CPU, an untouched page costs no memory. On a GPU, library kernels may read past a row's end, where
    # a stray NaN would survive its weight of zero.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    for group in groups:
        for layer, owner in zip(group.layers, groups[0].layers if group.table else group.layers, strict=True):
            mixer, pages = model.mixers[layer], (capacity.pool_size + 1, capacity.page_size)
            if layer != owner:
                assert mixer.cache_layout == model.mixers[owner].cache_layout
                mixer.cache = model.mixers[owner].cache
            else:
                mixer.cache = {
                    name: allocate(*pages, *shape, dtype=dtype, device=device)
                    for name, (shape, dtype) in mixer.cache_layout.items()
                }
