"""One device's model, cache and tables, behind `submit` and `collect`."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl.checkpoint.weights.loader import fit_to_files
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core.changes import Applied, WorkerChange
from minisgl.core.model_spec import Checkpoint
from minisgl.core.plan import Masks, StepPlan, StepResult
from minisgl.distributed.group import Group
from minisgl.layers.norm import Normed
from minisgl.worker.forward_pass import Step
from minisgl.worker.graphs import StepGraph
from minisgl.worker.in_flight import InFlight
from minisgl.worker.logprobs import LogprobTensors, OutputLogprobs, RowLogprobs, score_prompts
from minisgl.worker.lora.adapters import Adapters
from minisgl.worker.memory.sizes import logit_rows
from minisgl.worker.model_runner import ModelRunner
from minisgl.worker.model_setup import plan_models
from minisgl.worker.pooling.pooler import Pooled, Pooler
from minisgl.worker.sampler import Sampler
from minisgl.worker.slots import SlotTables
from minisgl.worker.speculation.speculator import Speculator
from minisgl.worker.updates.updater import Updater
from minisgl.worker.warm_up import warm_up

logger = logging.getLogger(__name__)


class _Forwarded(NamedTuple):
    """A step that has its logits, and is yet to be sampled."""

    plan: StepPlan
    step: Step
    graph: StepGraph | None
    prompt_logprobs: list[list[LogprobTensors]]


class _Launched(NamedTuple):
    """A step whose results are on their way to the host."""

    tokens: Tensor
    logprobs: RowLogprobs | None
    prompt_logprobs: list[list[LogprobTensors]]
    pooled: Pooled | None


class Worker:
    """Runs plans on one device. On a GPU, `submit` only enqueues, on one stream, and `collect` waits."""

    @torch.inference_mode()
    def __init__(self, config: Config, checkpoint: Checkpoint, group: Group) -> None:
        models = []
        for one in filter(None, (checkpoint, checkpoint.draft)):
            files = WeightFiles(one) if one.weight_files else None
            models.append((fit_to_files(one.spec, files, group) if files else one.spec, files))
        (main, *drafts), self.memory = plan_models(config, group, models)
        runtime, vocab_size = main.runtime, main.spec.output_size
        self.device, self.group = runtime.device, group
        self.capacity = capacity = self.memory.capacity
        self.chosen_flags: dict[str, str | int] = {
            "device": self.device.type,
            "dtype": str(runtime.dtype).removeprefix("torch."),
            "attention_backend": main.backend_name,
            "moe_backend": "fused" if runtime.kernels.fused_moe else "torch",
            "cuda_graph_max_bs": self.memory.max_graph_rows,
            "max_running_requests": capacity.num_slots,
            "num_pages": capacity.num_pages,
            "page_size": capacity.page_size,
            **({"num_states": capacity.num_states} if capacity.num_states else {}),
        }
        logger.info("%s on %s, attention %s", runtime.dtype, self.device, main.backend_name)
        logger.info("Memory:\n%s", self.memory)

        self.tables = tables = SlotTables(capacity, main.kv.strides, self.device)
        rows = logit_rows(capacity)
        self.logits = torch.empty(rows, vocab_size, dtype=torch.float32, device=self.device)
        self.sampler = Sampler(tables.newest, vocab_size, rows, runtime.kernels)
        self.logprobs = OutputLogprobs(self.sampler, runtime.kernels, config.logprobs_mode)
        self.pooler = main.spec.pooling and Pooler(main.spec.pooling, checkpoint.folder, self.device)
        self.runner = ModelRunner(main, capacity, tables, self.sampler, self.logits)
        draft = drafts[0] if drafts else None
        self.speculator = (
            Speculator(self.runner, draft, capacity, group) if capacity.max_draft_tokens else None
        )
        self.adapters = Adapters(self.runner.model, runtime, config, capacity) if config.enable_lora else None
        runners = self.speculator.runners if self.speculator else [self.runner]
        self.updater = Updater(runners, checkpoint, self.adapters, config)
        self.in_flight = InFlight[_Launched](self.device)
        self._awaits_masks = False
        warm_up(self)
        group.all_reduce_min(0)  # no rank is ready until all are

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> None:
        self._awaits_masks = plan.awaits_masks
        with self._on_our_gpu():
            self._forwarded = self._forward(plan)
            if not plan.awaits_masks:
                self._sample(self._forwarded, None)

    @torch.inference_mode()
    def submit_masks(self, masks: Masks) -> None:
        self._awaits_masks = False
        with self._on_our_gpu():
            self._sample(self._forwarded, masks)

    @torch.inference_mode()
    def apply(self, change: WorkerChange) -> Applied:
        with self._on_our_gpu():
            return self.updater.apply(change)

    def is_busy(self) -> bool:
        """Whether a GPU has a step under way."""
        return bool(self.in_flight) or (self._awaits_masks and self.device.type == "cuda")

    def wait(self, seconds: float) -> bool:
        return self.in_flight.wait(seconds)

    def collect(self) -> StepResult:
        """Waits for the oldest plan's result."""
        tokens, logprobs, prompt_logprobs, pooled = self.in_flight.pop()
        result = StepResult(
            tokens.tolist(),
            logprobs.read() if logprobs else {},
            [[entry for part in parts for entry in part.read()] for parts in prompt_logprobs],
        )
        return pooled.add_to(result) if pooled else result

    def drain(self) -> None:
        self._awaits_masks = False
        self.in_flight.drain()

    def _on_our_gpu(self) -> torch.cuda.device:
        """Makes our GPU the current one. That is set for each thread, and `LLM` may be called from any."""
        return torch.cuda.device(-1 if (index := self.device.index) is None else index)

    def _forward(self, plan: StepPlan) -> _Forwarded:
        self.tables.write_pages(plan.page_writes)
        if self.adapters:
            self.adapters.prepare(plan)
        (step, graph), forward_pass, prompt_logprobs = self.runner.load(plan), self.runner.forward_pass, []
        if self.speculator:
            self.speculator.before_forward(plan, step)
        if plan.scored:
            hidden, norm = states = forward_pass.hidden_states(step, kept=None)
            prompt_logprobs = score_prompts(forward_pass, states, plan)
            forward_pass.project(Normed(hidden[step.device.sampled_tokens], norm))
        else:
            self.runner.forward(step, graph)
        if self.speculator:
            self.speculator.before_sampling(plan, step)
        self.sampler.join(plan.joins)
        self.logprobs.join(plan.joins)
        return _Forwarded(plan, step, graph, prompt_logprobs)

    def _sample(self, forwarded: _Forwarded, masks: Masks | None) -> None:
        plan, step, graph, prompt_logprobs = forwarded
        count = plan.num_sampled
        tokens = self.sampler.drawn[:count]
        pooled = self.pooler.of_decoder(self.logits, plan) if self.pooler else None
        self.logprobs.before_sampling(plan, self.logits)
        if count:
            tokens = self.sampler.sample(self.logits, plan, step.device, masks, graph.draw if graph else None)
        logprobs = self.logprobs.after_sampling(plan, self.logits, step.device.sampled_slots)
        on_host = tokens.to("cpu", non_blocking=True, copy=True)
        self.in_flight.append(_Launched(on_host, logprobs, prompt_logprobs, pooled))
        if self.speculator:  # only now, so that the result need not wait for the drafter
            self.speculator.after_sampling(plan, step, tokens)
