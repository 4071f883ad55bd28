"""A model on its device, with its KV cache and CUDA graphs. A worker has a second for a drafter."""

import torch
from torch import Tensor

from minisgl.checkpoint.weights.loader import fill_at_random, load_weights
from minisgl.core.changes import MEMORY_PARTS
from minisgl.core.plan import Capacity, StepPlan
from minisgl.models.decoder import Model
from minisgl.models.selection import build_model
from minisgl.worker.forward_pass import ForwardPass, Step
from minisgl.worker.graphs import StepGraph, StepGraphs, graph_sizes
from minisgl.worker.layout import StepSize, lay_out, pack, unpack
from minisgl.worker.memory.releasable import ReleasableMemory
from minisgl.worker.memory.states import StateCache
from minisgl.worker.model_setup import ModelSetup
from minisgl.worker.recorded_steps import RecordedSteps
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables
from minisgl.worker.transfer import upload


class ModelRunner:
    def __init__(
        self,
        setup: ModelSetup,
        capacity: Capacity,
        tables: SlotTables,
        sampler: Sampler,
        logits: Tensor,
        target: Model | None = None,
    ) -> None:
        """`target` is the model that this one drafts for."""
        spec, files, runtime, backends, kv = self.setup = setup
        self.memory = {part: ReleasableMemory(runtime.device, part == "weights") for part in MEMORY_PARTS}
        with self.memory["weights"]:
            self.model = model = build_model(spec, runtime, target)
        if files:
            load_weights(model, files)
        else:
            fill_at_random(model, runtime.device)
        self.images = None
        if spec.vision:
            from minisgl.worker.images import ImageRunner  # transformers' models take seconds to import

            self.images = ImageRunner(spec.vision, runtime, files, capacity)
        torch.cuda.empty_cache()  # frees the temporaries of quantising
        is_hybrid = capacity.num_states and not target
        with self.memory["kv_cache"]:
            kv.allocate(model.mixers, capacity, runtime.device)
            self.recurrent = StateCache(model.mixers, capacity, runtime.device) if is_hybrid else None
        self.forward_pass = ForwardPass(model, kv.groups, tables, backends, logits, self.recurrent)
        self.sampler = sampler
        self.graphs = StepGraphs(self.forward_pass, sampler, [])

    def capture(self, capacity: Capacity, max_rows: int, decodes_only: bool = False) -> None:
        spec, _, runtime, backends, _ = self.setup
        if self.images:
            self.forward_pass.images = self.images.of_text
        capturable = all(backend.works_in_graphs for backend in backends)
        capturable &= runtime.kernels.fused_moe or not spec.has_experts
        mixed = self.forward_pass.plans_on_device and not decodes_only
        sizes = graph_sizes(capacity, max_rows if capturable else 0, mixed)
        if capturable and runtime.kernels.decodes_on_cpu and runtime.group.size == 1:
            self.graphs = RecordedSteps(self.forward_pass, self.sampler)
        else:
            self.graphs = StepGraphs(self.forward_pass, self.sampler, sizes)

    def load(self, plan: StepPlan) -> tuple[Step, StepGraph | None]:
        """Copies the plan's inputs to the device: into a CUDA graph's buffers, if one is large enough."""
        size = StepSize.of(plan)
        if self.recurrent:
            self.recurrent.prepare(plan)
        if self.images:
            self.forward_pass.images = self.images.prepare(plan)
        eager = plan.scored or plan.images or (size.prefills and self.forward_pass.prefers_eager(plan))
        if graph := None if eager else self.graphs.find(size):
            return graph.load(plan), graph
        host = lay_out(plan, size, self.forward_pass.tables.spare_slot)
        return Step(size, host, unpack(upload(pack(host), self.forward_pass.logits.device), host)), None

    def forward(self, step: Step, graph: StepGraph | None) -> None:
        if graph:
            graph.forward()
        else:
            self.forward_pass.forward(step)
