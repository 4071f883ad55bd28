"""The interface of a token mixer: the part of a block in which tokens see each other, such as attention."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from minisgl.attention.backend import AttentionShape, LatentShape
from minisgl.layers.norm import Normed

Plan = TypeVar("Plan")  # a backend's attention metadata for one step; not a `StepPlan`


class CacheBuffer(NamedTuple):
    """What one token takes in one of a layer's cache buffers, or one sequence in a buffer of its state."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class CacheView(NamedTuple, Generic[Plan]):
    """How the layers of one cache group reach their cache in this step."""

    kv_indices: Tensor  # [tokens]: where each token's KV goes
    positions: Tensor  # [tokens]: each token's place in its sequence
    attend: Plan  # from the mixer's backend


class Mixer(nn.Module, ABC, Generic[Plan]):
    """A mixer declares its cache, and the worker allocates it, chooses its backend and plans each step."""

    window: int | None = None  # its sliding window, which decides its cache group; None is full attention
    cache_layout: dict[str, CacheBuffer]
    cache: dict[str, Tensor]  # set by the worker: [pages, page_size, *shape] for each name in the layout
    kv_from: int | None = None  # the earlier layer whose `cache` and view it gets; its own layout is empty
    # A recurrent mixer has an empty `cache_layout`, and declares this. Its plan is a `RecurrentPlan`.
    state_layout: Mapping[str, CacheBuffer] = MappingProxyType({})
    state: dict[str, Tensor]  # set by the worker: [blocks, *shape], in which only a block is contiguous
    activation_bytes: int  # what `forward` allocates for each token

    @abstractmethod
    def backend_shape(self, device: torch.device, max_rows: int) -> AttentionShape | LatentShape | None:
        """What the worker must know to choose this mixer's backend. A recurrent mixer needs none."""

    @abstractmethod
    def forward(
        self, inputs: Normed, cos_sin: Tensor, view: CacheView[Plan], kept: Tensor | None, residual: Tensor
    ) -> Tensor:
        """Caches all the step's tokens, and adds the mixer's output to `residual` in place.

        If `kept` is given, only the tokens at those indices get an output, and `residual` holds only them.
        If it is empty, a mixer may return once it has written its cache.
        """
