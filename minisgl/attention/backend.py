"""The interfaces between mixers and their kernels.

The runner asks a `MixerBackend` for a plan once a step for each cache group, and the group's layers call it.
For ordinary attention that is a pair of `AttentionBackend`s, one for prefill rows and one for decode rows.
"""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from minisgl.core.model_spec import LatentSpec
from minisgl.core.plan import StepPlan
from minisgl_kernels.attention.decode import SharedPrefixes
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.selection import Kernels, choose_kernels

Plan = TypeVar("Plan", covariant=True)


@dataclass(frozen=True)
class AttentionShape:
    """One rank's attention layers, as a backend must know them before any step."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    max_rows: int
    dtype: torch.dtype
    device: torch.device
    fp8_cache: bool = False
    kernels: Kernels = field(default_factory=choose_kernels)
    sinks: bool = False


@dataclass(frozen=True)
class LatentShape:
    """The same for latent attention, whose kernels take their sizes from the tensors."""

    device: torch.device
    kernels: Kernels


@dataclass(frozen=True)
class DenseLatentShape(LatentShape):
    """Latent attention without an indexer, whose backend chooses kernels by their cost."""

    spec: LatentSpec
    heads: int  # on this rank
    dtype: torch.dtype


@dataclass(frozen=True)
class Rows:
    """Rows of a step, one for each sequence. The host has their sizes too, so nothing is read back."""

    paged: PagedRows
    lengths: list[int]  # of each sequence, with its new tokens
    starts: list[int]  # row r has the step's tokens from starts[r] up to starts[r + 1]
    page_size: int
    window: int | None = None
    group: int = 0  # the cache group whose layers will attend
    in_graph: bool = False  # the tensors will hold other rows at each replay
    shared: SharedPrefixes | None = None  # of the decode rows, for a backend with cascade attention
    lookahead: Tensor | None = None  # [tokens]: how many later ones each sees, in a bidirectional image

    @property
    def tokens(self) -> slice:
        """Where these rows lie among the step's tokens."""
        return slice(self.starts[0], self.starts[-1])

    @property
    def max_query_len(self) -> int:
        return max(end - start for start, end in zip(self.starts, self.starts[1:], strict=False))


class MixerBackend(Protocol[Plan]):
    """The kernels of one kind of mixer, as the runner and the memory plan see them."""

    name: str  # as --attention-backend would spell it
    page_size: int
    works_in_graphs: bool  # whether a CUDA graph can capture a step of decode rows
    plans_on_device: bool  # it needs no row's size on the host, so a graph can capture any step

    def can_read(self, page_size: int) -> bool:
        """Whether it could take this page size in place of its own, to suit the model's other backends."""
        return True

    def plan(self, rows: Rows, num_decodes: int, num_prefills: int) -> Plan:
        """Prepares what one cache group's layers call. `rows` are the decodes, the prefills, then padding."""

    def prepare_graph(self, rows: Rows, num_decodes: int) -> None:
        """Does the host's part of `plan`, if any, before a capture and before each replay."""
        return

    def prefers_eager(self, step: StepPlan) -> bool:
        """Whether a step with prompts is quicker without a CUDA graph, in kernels that none can capture."""
        return False

    def scratch_tokens(self, context: int) -> int:
        """How many tokens of one layer's cache a call may copy."""

    def workspace_bytes(self, context: int) -> int:
        """What else a call allocates, however few tokens the step has."""
        return 0


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        """Runs one layer's attention for the planned rows, and leaves the rest of `out` alone.

        `queries` and `out` are [tokens, heads, head_dim], and the caches
        [pages, page_size, kv_heads, head_dim]. `sinks`, [heads], is given by name, if the shape has them.
        """


class AttentionBackend(Protocol):
    """One library's kernels for paged attention. It plans once a step for each cache group."""

    name: str
    works_in_graphs: bool = True  # whether `plan_decode` and its result can be captured
    plans_on_device: bool = False  # it needs no row's size on the host, so prefill can be captured too

    def plan_decode(self, rows: Rows) -> Attend: ...

    def plan_prefill(self, rows: Rows) -> Attend: ...

    def prepare_graph(self, rows: Rows) -> None:
        """Does the host's part of `plan_decode`, if any, before a capture and before each replay."""
        return

    def prefers_eager(self, step: StepPlan) -> bool:
        """As in `MixerBackend`."""
        return False

    def page_size_for(self, wanted: int, decoding: bool) -> int:
        """The nearest page size that the backend can read in that phase."""
        return wanted

    def scratch_tokens(self, context: int) -> int:
        """How many tokens of one layer's KV a call may copy."""
        return 0
