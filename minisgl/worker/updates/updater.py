"""Applies a change on all ranks or on none: each checks it, they agree, and only then do they write."""

import logging
from collections.abc import Callable

import safetensors.torch
import torch

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.changes import (
    Adapter,
    Applied,
    JoinTrainer,
    LeaveTrainers,
    LoadCheckpoint,
    LoadTensors,
    ReceiveTensors,
    SetAdapters,
    Sleep,
    Wake,
    WorkerChange,
)
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint
from minisgl.worker.lora.adapters import Adapters
from minisgl.worker.model_runner import ModelRunner
from minisgl.worker.updates.trainer_group import TrainerGroup
from minisgl.worker.updates.weights import Write, from_checkpoint, from_tensors

logger = logging.getLogger(__name__)


class Updater:
    def __init__(
        self, runners: list[ModelRunner], checkpoint: Checkpoint, adapters: Adapters | None, config: Config
    ) -> None:
        """`runners` has the model, and then any drafter, whose weights are updated only if it is MTP."""
        self.checkpoint, self.adapters, self.seconds = checkpoint, adapters, config.step_timeout
        self.runners = runners if config.speculative_algorithm == "mtp" else runners[:1]
        self.runtime, self.all_runners = runners[0].setup.runtime, runners
        self.trainers: dict[str, TrainerGroup] = {}

    def apply(self, change: WorkerChange) -> Applied:
        writes: list[Write] = []
        if error := self._on_all_ranks(lambda: writes.extend(self._check(change))):
            return Applied(error)

        def write() -> None:
            for runner in self.all_runners:
                runner.graphs.forget_weights()
            for one in writes:
                one()
            if self.runtime.device.type == "cuda":  # the caller may now overwrite its tensors
                torch.cuda.synchronize()

        error = self._on_all_ranks(write)
        return Applied(error, is_partial=bool(error))

    def _on_all_ranks(self, work: Callable[[], None]) -> str:
        """Returns "" if the work has succeeded on every rank, and else the reason."""
        error = ""
        try:
            work()
        except Exception as failure:
            error = one_line(failure)
            if not isinstance(failure, StartupError):
                logger.exception("A change has failed")
        is_done = self.runtime.group.all_reduce_min(int(not error))
        return "" if is_done else error or "it has failed on another rank"

    def _check(self, change: WorkerChange) -> list[Write]:
        match change:
            case SetAdapters(kept, new):
                return [self._set_adapters(kept, new)]
            case LoadCheckpoint(checkpoint):
                sources = zip(self.runners, filter(None, (checkpoint, checkpoint.draft)), strict=False)
                return [from_checkpoint(runner, source) for runner, source in sources]
            case LoadTensors(_, given):
                tensors = safetensors.torch.load(given) if isinstance(given, bytes) else given
                return [from_tensors(self.runners, tensors, self.checkpoint)]
            case JoinTrainer():
                rank, device = self.runtime.group.rank, self.runtime.device
                self.trainers[change.group_name] = TrainerGroup(change, rank, device, self.seconds)
                return []
            case LeaveTrainers():
                self.trainers.clear()
                return []
            case ReceiveTensors():
                return [from_tensors(self.runners, self._receive(change), self.checkpoint)]
            case Sleep(parts):
                releases = [one.memory[part].release for one in self.all_runners for part in parts]
                return [*releases, torch.cuda.empty_cache]
            case Wake(parts):  # a trainer in this process may have left its memory in PyTorch's cache
                restores = [one.memory[part].restore for one in self.all_runners for part in parts]
                return [torch.cuda.empty_cache, *restores]

    def _set_adapters(self, kept: list[str], new: list[Adapter]) -> Write:
        adapters = self.adapters
        assert adapters
        loaded = {digest: adapters.loaded[digest] for digest in kept}
        loaded |= {adapter.digest: adapters.read(adapter) for adapter in new}

        def write() -> None:
            adapters.loaded = loaded

        return write

    def _receive(self, wanted: ReceiveTensors) -> dict[str, torch.Tensor]:
        """All of them arrive before any is checked, so that a refusal doesn't leave the trainer waiting."""
        # It is put back only once all has arrived, or else it would be out of step with the trainer.
        if not (trainer := self.trainers.pop(wanted.group_name, None)):
            self.trainers.clear()
            raise StartupError(
                f"the workers are in no group {wanted.group_name!r}; see /init_weights_update_group"
            )
        tensors = trainer.receive(wanted)
        self.trainers[wanted.group_name] = trainer
        return tensors
