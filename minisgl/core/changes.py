"""Changes to a running engine: its adapters, its weights, pauses and sleep. Each is applied between steps."""

from typing import Any, Literal

from msgspec import Struct

from minisgl.core.model_spec import Checkpoint

MemoryPart = Literal["weights", "kv_cache"]  # what sleep can release
MEMORY_PARTS: tuple[MemoryPart, ...] = ("weights", "kv_cache")


class Adapter(Struct, frozen=True):
    """A LoRA adapter's content, so that new workers get it back whatever became of its files."""

    digest: str
    weights: bytes  # in the safetensors format
    alpha: float
    alpha_pattern: dict[str, float]  # overrides `alpha`, by a regular expression for a module name's end
    use_rslora: bool


# What the workers do


class SetAdapters(Struct, tag=True):
    kept: list[str]  # digests; the others are dropped
    new: list[Adapter]


class LoadCheckpoint(Struct, tag=True):
    checkpoint: Checkpoint


class LoadTensors(Struct, tag=True):
    names: list[str]
    tensors: Any  # a dict of them, or for workers in other processes its safetensors bytes


class JoinTrainer(Struct, tag=True):
    """Join a trainer's process group. Worker r takes the rank `rank_offset` + r."""

    host: str
    port: int
    rank_offset: int
    world_size: int
    group_name: str
    backend: Literal["nccl", "gloo"]


class LeaveTrainers(Struct, tag=True):
    """Close every trainer's group, since the next update would receive a refused one's broadcasts."""


class ReceiveTensors(Struct, tag=True):
    """Rank 0 of that group broadcasts them, in this order."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str


class Sleep(Struct, tag=True):
    parts: frozenset[MemoryPart]


class Wake(Struct, tag=True):
    parts: frozenset[MemoryPart]


WorkerChange = (
    SetAdapters | LoadCheckpoint | LoadTensors | JoinTrainer | LeaveTrainers | ReceiveTensors | Sleep | Wake
)


class Applied(Struct, tag=True):
    """The workers' answer to a change, on which all ranks agree."""

    error: str = ""
    is_partial: bool = False  # the error came after some weights had been overwritten


# What the engine is asked to do


class LoadAdapter(Struct, tag=True):
    name: str
    adapter: Adapter
    replaces: bool = False  # an adapter of that name, if there is one


class UnloadAdapter(Struct, tag=True):
    name: str


class UpdateWeights(Struct, tag=True):
    source: LoadCheckpoint | LoadTensors | ReceiveTensors
    version: str | None = None  # by default, the number of updates so far


class Pause(Struct, tag=True):
    preempts: bool  # also empty the KV cache


class Continue(Struct, tag=True):
    pass


Change = (
    LoadAdapter
    | UnloadAdapter
    | UpdateWeights
    | JoinTrainer
    | LeaveTrainers
    | Pause
    | Continue
    | Sleep
    | Wake
)


class ChangeRequest(Struct, tag=True):
    """Frontend to scheduler."""

    id: int  # of the `Answer`
    change: Change
