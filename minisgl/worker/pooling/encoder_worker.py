"""The worker of an encoder such as BERT. Each step runs whole prompts, and nothing is kept between steps."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
import torch

from minisgl.checkpoint.weights.plain_modules import check_module, load_module, module_bytes
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.changes import Applied, WorkerChange
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.core.plan import Capacity, Masks, StepPlan, StepResult
from minisgl.core.pooling import PoolingOptions
from minisgl.distributed.group import Group
from minisgl.models.encoders.config import first_position
from minisgl.models.encoders.encoder import Bucket, EncoderModel
from minisgl.worker.in_flight import InFlight
from minisgl.worker.memory.plan import GIB, MemoryPlan, measure_budget
from minisgl.worker.pooling.pooler import Pooled, Pooler, pool
from minisgl.worker.runtime import choose_runtime
from minisgl.worker.transfer import upload

logger = logging.getLogger(__name__)

_CPU_STEP_TOKENS = 1024  # a larger step's activations no longer fit a CPU's caches
_BUCKET_RATIO = 0.8  # of a bucket's shortest prompt to its longest


def plan_encoder(config: Config, spec: ModelSpec, files: WeightFiles | None) -> MemoryPlan:
    """Plans without loading. The scheduler counts pages, so each prompt gets one that holds nothing."""
    assert spec.encoder
    runtime, slots = choose_runtime(config, spec, Group()), config.max_running_requests
    model, budget = (
        EncoderModel(spec.encoder, runtime.dtype, torch.device("meta")),
        measure_budget(config, runtime),
    )
    if files:
        check_module(model.module, files)
    context = config.max_seq_len_override or spec.max_positions
    tokens = config.max_prefill_length if budget.on_gpu else min(config.max_prefill_length, _CPU_STEP_TOKENS)
    tokens = max(tokens, context)
    parts = {"weights": module_bytes(model.module), "activations": tokens * model.activation_bytes}
    if (total := sum(parts.values())) > budget.free_bytes:
        raise StartupError(
            f"not enough memory: {total / GIB:.2f} GiB must fit in {budget.free_bytes / GIB:.2f}"
        )
    return MemoryPlan(
        Capacity(2 * slots, context, slots, context, tokens, tokens, whole_prompts=True), 0, parts, budget
    )


class EncoderWorker:
    """Offers what `Worker` does."""

    @torch.inference_mode()
    def __init__(self, config: Config, checkpoint: Checkpoint, group: Group) -> None:
        spec, files = checkpoint.spec, None if config.dummy_weight else WeightFiles(checkpoint)
        assert spec.encoder and spec.pooling
        runtime, self.memory = choose_runtime(config, spec, group), plan_encoder(config, spec, files)
        self.group, self.device, self.capacity = group, runtime.device, self.memory.capacity
        self.chosen_flags: dict[str, str | int] = {
            "device": self.device.type,
            "dtype": str(runtime.dtype).removeprefix("torch."),
        }
        logger.info("%s on %s, context %d", runtime.dtype, self.device, self.capacity.max_seq_len)
        logger.info("Memory:\n%s", self.memory)
        self.model = EncoderModel(spec.encoder, runtime.dtype, self.device)
        load_module(self.model.module, files, runtime)
        self.first_position = first_position(spec.encoder)
        self.pooler = Pooler(spec.pooling, checkpoint.folder, self.device)
        self.in_flight = InFlight[Pooled](self.device)

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> None:
        given = self.pooler.options(plan)
        order = np.argsort(plan.counts)[::-1]
        counts, options = np.array(plan.counts)[order], [given[row] or PoolingOptions() for row in order]
        positions = np.concatenate([np.arange(count) for count in counts])
        starts = (np.cumsum(plan.counts) - plan.counts)[order]
        token_ids = np.array(plan.prompt_tokens)[starts.repeat(counts) + positions]
        types = positions >= np.repeat([one.second_from or 2**31 for one in options], counts)
        columns = upload(np.stack([token_ids, positions + self.first_position, types]), self.device)
        buckets = list(self._buckets(counts))
        states = self.model.states(columns[0], columns[1], columns[2], buckets)

        spec, values = self.pooler.spec, []
        firsts = upload([one.pooled_from for one in options], self.device)
        for bucket, first in zip(buckets, firsts.split([len(one.indices) for one in buckets]), strict=True):
            if spec.task == "score":
                values.append(self.model.classify(states[bucket.indices[:, :1]]))
                continue
            padded = bucket.gather(states).float()
            is_pooled = bucket.is_token & (
                torch.arange(padded.shape[1], device=self.device) >= first[:, None]
            )
            values.append(torch.cat([pool(padded, is_pooled, mode) for mode in spec.modes], dim=1))
        pooled = self.pooler.finish(torch.cat(values)[upload(np.argsort(order), self.device)], given)
        self.in_flight.append(pooled)

    def submit_masks(self, masks: Masks) -> None:
        raise AssertionError("an encoder samples nothing")

    def apply(self, change: WorkerChange) -> Applied:
        return Applied("an encoder can't be changed while it runs")

    def is_busy(self) -> bool:
        return bool(self.in_flight)

    def wait(self, seconds: float) -> bool:
        return self.in_flight.wait(seconds)

    def collect(self) -> StepResult:
        pooled = self.in_flight.pop()
        return pooled.add_to(StepResult([0] * len(pooled.options)))

    def drain(self) -> None:
        self.in_flight.drain()

    def _buckets(self, counts: np.ndarray) -> Iterator[Bucket]:
        """Groups prompts that are sorted longest first."""
        starts, edges = np.cumsum(counts) - counts, [0]
        for row, count in enumerate(counts):
            if count < _BUCKET_RATIO * counts[edges[-1]]:
                edges.append(row)
        for first, end in itertools.pairwise([*edges, len(counts)]):
            places, lengths = np.arange(counts[first]), counts[first:end, None]
            indices, is_token = starts[first:end, None] + np.minimum(places, lengths - 1), places < lengths
            yield Bucket(*(upload(one, self.device) for one in (indices, is_token, np.flatnonzero(is_token))))
