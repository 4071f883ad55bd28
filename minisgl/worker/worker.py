"""One device's model, cache and tables, behind `submit` and `collect`."""

import dataclasses
import logging
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl.attention.selection import choose_backends
from minisgl.config import Config
from minisgl.console import progress
from minisgl.core.model_spec import Checkpoint
from minisgl.core.plan import StepPlan, StepResult
from minisgl.distributed.group import Group
from minisgl.layers.attention import attention_shape
from minisgl.models.decoder import Decoder
from minisgl.models.loader import WeightFiles, fill_at_random
from minisgl.models.prepacking import prepack
from minisgl.worker.device import choose_placement, upload
from minisgl.worker.graphs import StepGraphs, graph_sizes
from minisgl.worker.layout import StepSize, lay_out, pack, unpack
from minisgl.worker.memory import allocate_cache, measure_budget, plan_memory
from minisgl.worker.runner import Runner, Step
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables
from minisgl.worker.warm_up import warm_up_plans

logger = logging.getLogger(__name__)


class _Launched(NamedTuple):
    sampled_slots: list[int]
    newest: Tensor
    event: torch.cuda.Event | None


class Worker:
    """On a GPU, `submit` only enqueues, on one stream, and `collect` is the one place that waits."""

    @torch.inference_mode()
    def __init__(self, config: Config, checkpoint: Checkpoint, group: Group) -> None:
        files = WeightFiles(checkpoint)
        spec = files.spec(group)
        placement = choose_placement(config, spec, group)
        self.device = placement.device
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

        # Everything that can be refused is refused here, before the slow part.
        weightless = Decoder(spec, dataclasses.replace(placement, device=torch.device("meta")))
        if not config.dummy_weight:
            files.check(weightless)
        shape = attention_shape(spec, placement, config.max_running_requests)
        prefill, decode, _ = backends = choose_backends(config, shape)
        self.memory = plan_memory(
            config, spec, weightless, placement, backends, measure_budget(config, placement)
        )
        self.capacity = capacity = self.memory.capacity
        self.chosen_flags: dict[str, str | int] = {
            "device": self.device.type,
            "dtype": str(placement.dtype).removeprefix("torch."),
            "attention_backend": f"{prefill.name},{decode.name}",
            "moe_backend": "fused" if placement.fused_moe else "torch",
            "cuda_graph_max_bs": self.memory.max_graph_rows,
            "num_pages": capacity.num_pages,
            "page_size": capacity.page_size,
        }
        logger.info("%s on %s, attention %s,%s", placement.dtype, self.device, prefill.name, decode.name)
        logger.info("Memory:\n%s", self.memory)

        self.model = Decoder(spec, placement)
        if config.dummy_weight:
            fill_at_random(self.model, self.device)
        else:
            files.load(self.model)
        if self.device.type == "cpu":
            prepack(self.model)
        allocate_cache(self.model, capacity, self.device)
        self.tables = SlotTables(capacity, self.device)
        self.sampler = Sampler(self.tables.newest, spec.vocab_size)
        logits = torch.empty(capacity.num_slots, spec.vocab_size, dtype=torch.float32, device=self.device)
        self.runner = Runner(self.model, self.tables, backends, logits)
        self.in_flight: deque[_Launched] = deque()
        capturable = decode.works_in_graphs and (placement.fused_moe or not spec.experts)
        mixed = prefill.plans_on_device and decode.plans_on_device
        self._warm_up(graph_sizes(capacity, self.memory.max_graph_rows if capturable else 0, mixed))
        group.smallest(0)  # no rank is ready until all are

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> None:
        # The current GPU is a thread's own, and `LLM` may be called from any.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self._launch(plan)

    def has_result(self) -> bool:
        """Whether `collect` would return at once."""
        return bool(self.in_flight) and ((event := self.in_flight[0].event) is None or event.query())

    def collect(self) -> StepResult:
        """The result of the oldest plan."""
        slots, newest, event = self.in_flight.popleft()
        if event is not None:
            event.synchronize()
        return StepResult(newest.numpy()[slots, None].tolist())

    def drain(self) -> None:
        while self.in_flight:
            self.collect()

    def _launch(self, plan: StepPlan) -> None:
        self.tables.write_pages(plan.page_writes)
        size = StepSize.of(plan)
        if graph := self.graphs.find(size):
            step = graph.load(plan)
            graph.forward()
        else:
            host = lay_out(plan, size, self.tables.spare_slot)
            step = Step(size, host, unpack(upload(pack(host), self.device), host))
            self.runner.forward(step)
        self.sampler.admit(plan.joins)
        if plan.num_sampled:
            self.sampler.sample(self.runner.logits, plan, step.device, graph.draw if graph else None)
        # The copy lands in pinned memory, and is valid once the event has passed.
        newest = self.tables.newest.to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        self.in_flight.append(_Launched(plan.slots[: plan.num_sampled], newest, event))

    def _warm_up(self, sizes: list[StepSize]) -> None:
        """The steps run before there are graphs, which would hide the kernels that only eager steps use."""
        plans = list(warm_up_plans(self.capacity)) if self.device.type == "cuda" else []
        self.graphs = StepGraphs(self.runner, self.sampler, [])
        for plan in progress(plans, "Compiling kernels") if plans else ():
            self.submit(plan)
        self.graphs = StepGraphs(self.runner, self.sampler, sizes)
        if plans:
            self.submit(plans[0])  # the largest must also fit beside the graphs
        self.drain()
