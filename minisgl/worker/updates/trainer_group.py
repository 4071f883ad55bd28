"""A process group that a trainer has opened, from whose rank 0 the workers receive weights."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minisgl.core import StartupError
from minisgl.core.changes import JoinTrainer, ReceiveTensors

_CANARY_BYTES = 16


class TrainerGroup:
    def __init__(self, join: JoinTrainer, rank: int, device: torch.device, seconds: float) -> None:
        """Waits for the other ranks. It leaves torch's default group to tensor parallelism."""
        if join.backend == "nccl" and device.type != "cuda":
            raise StartupError("the backend nccl needs a GPU; use gloo")
        self.device = device if join.backend == "nccl" else torch.device("cpu")
        timeout, rank = timedelta(seconds=seconds), join.rank_offset + rank
        store: dist.Store = dist.TCPStore(join.host, join.port, join.world_size, False, timeout)
        # The keys under which a trainer written for SGLang looks for us: its own prefix, and torch's two.
        for prefix in (join.group_name, f"{join.group_name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if join.backend == "nccl" else dist.ProcessGroupGloo
        self.group = kind(store, rank, join.world_size, timeout)

    def receive(self, wanted: ReceiveTensors) -> dict[str, Tensor]:
        dtypes: list[Any] = [getattr(torch, name.removeprefix("torch."), None) for name in wanted.dtypes]
        for name, dtype in zip(wanted.dtypes, dtypes, strict=True):
            if not isinstance(dtype, torch.dtype):
                raise StartupError(f"{name!r} is not a dtype; open the group again")
        buffers = [
            torch.empty(shape, dtype=dtype, device=self.device)
            for shape, dtype in zip(wanted.shapes, dtypes, strict=True)
        ]
        # Gloo takes a message that is shorter than its buffer, so each buffer ends in bytes that must vanish.
        canary = torch.tensor([*os.urandom(_CANARY_BYTES)], dtype=torch.uint8, device=self.device)
        ends = {
            name: buffer.view(-1).view(torch.uint8)[-_CANARY_BYTES:].copy_(canary)
            for name, buffer in zip(wanted.names, buffers, strict=True)
            if buffer.nbytes >= _CANARY_BYTES
        }
        for work in [self.group.broadcast(buffer, 0) for buffer in buffers]:
            work.wait()
        for name, end in ends.items():
            if torch.equal(end, canary):
                raise StartupError(
                    f"{name} came with fewer bytes than its dtype and shape; open the group again"
                )
        return dict(zip(wanted.names, buffers, strict=True))
