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
from minisgl.core.plan import Masks, StepPlan, StepResult
from minisgl.distributed.group import Group
from minisgl.layers.attention import attention_shape
from minisgl.layers.norm import Normed
from minisgl.models.decoder import Decoder
from minisgl.models.loader import WeightFiles, fill_at_random
from minisgl.models.prepacking import prepack
from minisgl.worker.device import choose_placement, upload
from minisgl.worker.graphs import StepGraph, StepGraphs, graph_sizes
from minisgl.worker.layout import StepSize, lay_out, pack, unpack
from minisgl.worker.logprobs import OutputLogprobs, Scores, read_rows, score_prompts
from minisgl.worker.memory import MIN_LOGIT_ROWS, allocate_cache, measure_budget, plan_memory
from minisgl.worker.runner import Runner, Step
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables
from minisgl.worker.warm_up import warm_up_plans

logger = logging.getLogger(__name__)


class _Forwarded(NamedTuple):
    """A step that has its logits, and is yet to be sampled."""

    plan: StepPlan
    step: Step
    graph: StepGraph | None
    prompt_scores: list[list[Scores]]


class _Launched(NamedTuple):
    sampled_slots: list[int]
    newest: Tensor
    tops: dict[int, int]
    scores: Scores | None
    prompt_scores: list[list[Scores]]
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
        self.logprobs = OutputLogprobs()
        logit_rows = max(capacity.num_slots, MIN_LOGIT_ROWS)
        logits = torch.empty(logit_rows, spec.vocab_size, dtype=torch.float32, device=self.device)
        self.runner = Runner(self.model, self.tables, backends, logits)
        self.in_flight: deque[_Launched] = deque()
        capturable = decode.works_in_graphs and (placement.fused_moe or not spec.experts)
        mixed = prefill.plans_on_device and decode.plans_on_device
        self._warm_up(graph_sizes(capacity, self.memory.max_graph_rows if capturable else 0, mixed))
        group.smallest(0)  # no rank is ready until all are

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> None:
        with self._on_our_gpu():
            self._forwarded = self._forward(plan)
            if not plan.awaits_masks:
                self._sample(self._forwarded, None)

    @torch.inference_mode()
    def submit_masks(self, masks: Masks) -> None:
        with self._on_our_gpu():
            self._sample(self._forwarded, masks)

    def has_result(self) -> bool:
        """Whether `collect` would return at once."""
        return bool(self.in_flight) and ((event := self.in_flight[0].event) is None or event.query())

    def collect(self) -> StepResult:
        """The result of the oldest plan."""
        slots, newest, tops, scores, prompt_scores, event = self.in_flight.popleft()
        if event is not None:
            event.synchronize()
        return StepResult(
            newest.numpy()[slots, None].tolist(),
            read_rows(scores, tops) if scores else {},
            [[entry for part in parts for entry in part.read()] for parts in prompt_scores],
        )

    def drain(self) -> None:
        while self.in_flight:
            self.collect()

    def _on_our_gpu(self) -> torch.cuda.device:
        """The current GPU is a thread's own, and `LLM` may be called from any."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _forward(self, plan: StepPlan) -> _Forwarded:
        self.tables.write_pages(plan.page_writes)
        size, prompt_scores = StepSize.of(plan), []
        if graph := None if plan.scored else self.graphs.find(size):
            step = graph.load(plan)
            graph.forward()
        else:
            host = lay_out(plan, size, self.tables.spare_slot)
            step = Step(size, host, unpack(upload(pack(host), self.device), host))
            if plan.scored:
                hidden, norm = states = self.runner.states(step, kept=None)
                prompt_scores = score_prompts(self.runner, states, plan)
                self.runner.project(Normed(hidden[step.device.sampled_tokens], norm))
            else:
                self.runner.forward(step)
        self.sampler.admit(plan.joins)
        self.logprobs.admit(plan.joins)
        return _Forwarded(plan, step, graph, prompt_scores)

    def _sample(self, forwarded: _Forwarded, masks: Masks | None) -> None:
        plan, step, graph, prompt_scores = forwarded
        slots, logits, scores = plan.slots[: plan.num_sampled], self.runner.logits, None
        if tops := self.logprobs.wanted(slots):
            distributions = logits[: len(slots)].log_softmax(1)  # before the sampler changes the logits
        if slots:
            self.sampler.sample(logits, plan, step.device, masks, graph.draw if graph else None)
        if tops:
            tokens = self.tables.newest[step.device.sampled_slots[: len(slots)]]
            scores = Scores.of(distributions, tokens, max(tops.values()))
        # The copy lands in pinned memory, and is valid once the event has passed.
        newest = self.tables.newest.to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        self.in_flight.append(_Launched(slots, newest, tops, scores, prompt_scores, event))

    def _warm_up(self, sizes: list[StepSize]) -> None:
        """The steps run before there are graphs, which would hide the kernels that only eager steps use."""
        plans = list(warm_up_plans(self.capacity)) if self.device.type == "cuda" else []
        self.graphs = StepGraphs(self.runner, self.sampler, [])
        for plan in progress(plans, "Compiling kernels") if plans else ():
            self.submit(plan)
            if plan.awaits_masks:
                self.submit_masks(Masks([0], b"\xff" * 4 * -(-self.sampler.vocab_size // 32)))
        self.graphs = StepGraphs(self.runner, self.sampler, sizes)
        if plans:
            self.submit(plans[0])  # the largest must also fit beside the graphs
        self.drain()
