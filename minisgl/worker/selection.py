"""Chooses the kind of worker that a checkpoint needs."""

from typing import TYPE_CHECKING

from minisgl.config import Config
from minisgl.core.model_spec import Checkpoint
from minisgl.distributed.group import Group
from minisgl.worker.worker import Worker

if TYPE_CHECKING:
    from minisgl.worker.pooling.encoder_worker import EncoderWorker


def make_worker(config: Config, checkpoint: Checkpoint, group: Group) -> "Worker | EncoderWorker":
    if not checkpoint.spec.encoder:
        return Worker(config, checkpoint, group)
    from minisgl.worker.pooling.encoder_worker import (
        EncoderWorker,  # transformers' models take seconds to import
    )

    return EncoderWorker(config, checkpoint, group)
