"""One device's model, cache and tables, behind `submit` and `collect`."""

import dataclasses
import logging
from collections import deque

import torch
from torch import Tensor

from minisgl.attention.selection import choose_backends
from minisgl.config import Config
from minisgl.core.model_spec import Checkpoint
from minisgl.core.plan import StepPlan, StepResult
from minisgl.distributed.group import Group
from minisgl.layers.attention import attention_shape
from minisgl.models.decoder import Decoder
from minisgl.models.loader import WeightFiles, fill_at_random
from minisgl.worker.device import choose_placement, upload
from minisgl.worker.graphs import DecodeGraphs
from minisgl.worker.memory import allocate_cache, plan_memory
from minisgl.worker.runner import Runner
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables, StepLayout
from minisgl.worker.warm_up import warm_up_plans
from minisgl_kernels.rows import PagedRows

logger = logging.getLogger(__name__)


class Worker:
    """On a GPU, `submit` only enqueues, on one stream, and `collect` is the one place that waits."""

    @torch.inference_mode()
    def __init__(self, config: Config, checkpoint: Checkpoint, group: Group) -> None:
        files = WeightFiles(checkpoint)
        spec = files.spec()
        placement = choose_placement(config, spec, group)
        self.device = placement.device
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

        # Everything that can be refused is refused here, before the slow part.
        weightless = Decoder(spec, dataclasses.replace(placement, device=torch.device("meta")))
        if not config.dummy_weight:
            files.check(weightless)
        prefill, decode, _ = backends = choose_backends(config, attention_shape(spec, placement))
        self.memory = plan_memory(config, spec, weightless, placement, backends)
        self.capacity = capacity = self.memory.capacity
        logger.info("%s on %s, attention %s,%s", placement.dtype, self.device, prefill.name, decode.name)
        logger.info("Memory: %s", self.memory)

        self.model = Decoder(spec, placement)
        if config.dummy_weight:
            fill_at_random(self.model, self.device)
        else:
            files.load(self.model)
        allocate_cache(self.model, capacity, self.device)
        self.tables = SlotTables(capacity, self.device)
        self.sampler = Sampler(capacity.num_slots, spec.vocab_size, self.device)
        self.runner = Runner(self.model, self.tables, prefill, decode)
        self.in_flight: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        capturable = decode.works_in_graphs and (placement.fused_moe or not spec.experts)
        self.graphs = DecodeGraphs(self.runner, self.memory.max_graph_rows if capturable else 0)
        if self.device.type == "cuda":
            logger.info("Compiling kernels and trying the largest step")
            for plan in warm_up_plans(capacity):
                self.submit(plan)
            self.drain()
        group.smallest(0)  # no rank is ready until all are

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> None:
        self.tables.write_pages(plan.page_writes)
        self.sampler.admit(plan.joins)
        hidden, rows = self._forward(plan)
        tokens = self._sample(plan, hidden, rows) if plan.num_sampled else self.tables.newest[:0]
        # The copy lands in pinned memory, and is valid once the event has passed.
        tokens = tokens.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        self.in_flight.append((tokens, event))

    def has_result(self) -> bool:
        """Whether `collect` would return at once."""
        return bool(self.in_flight) and ((event := self.in_flight[0][1]) is None or event.query())

    def collect(self) -> StepResult:
        """The result of the oldest plan."""
        tokens, event = self.in_flight.popleft()
        if event is not None:
            event.synchronize()
        return StepResult([[token] for token in tokens.tolist()])

    def drain(self) -> None:
        while self.in_flight:
            self.collect()

    def _forward(self, plan: StepPlan) -> tuple[Tensor, PagedRows]:
        if graph := self.graphs.find(plan):
            return graph.replay(plan)
        layout = StepLayout.of(plan)
        tokens, rows = layout.unpack(upload(layout.pack(), self.device), self.tables.page_table)
        return self.runner.forward(tokens, rows, self.runner.plan_attention(layout, rows)), rows

    def _sample(self, plan: StepPlan, hidden: Tensor, rows: PagedRows) -> Tensor:
        count = plan.num_sampled
        last_of_rows = hidden[rows.starts[1 : count + 1] - 1] if plan.prompt_tokens else hidden[:count]
        slots = rows.slots[:count]
        tokens = self.sampler.sample(self.model.head.logits(last_of_rows), plan, slots, rows.lengths[:count])
        self.tables.newest[slots] = tokens
        return tokens
