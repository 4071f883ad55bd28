"""One rank's view of its group. A model on one device is a group of one."""

import functools
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """For contiguous tensors of any size. On a GPU they only enqueue, so a graph can capture them."""

    def all_reduce(self, tensor: Tensor) -> None: ...

    def all_gather(self, tensor: Tensor, gathered: Tensor) -> None: ...

    def smallest(self, value: int) -> int: ...


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    collectives: Collectives | None = None
    sums_in_order: bool = False  # the libraries' order depends on a tensor's size, and on the place in it

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's part of `count` things of `unit` rows each. Too few things are repeated."""
        first = count * self.rank // self.size
        return range(first * unit, max(first + 1, count * (self.rank + 1) // self.size) * unit)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.collectives and self.sums_in_order and self.size > 2:
            gathered = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
            self.collectives.all_gather(tensor, gathered)
            tensor.copy_(functools.reduce(Tensor.add_, gathered.split(len(tensor))))
        elif self.collectives:
            self.collectives.all_reduce(tensor)
        return tensor

    def join_columns(self, tensor: Tensor) -> Tensor:
        """The ranks' matrices, which have one shape, side by side."""
        if not self.collectives:
            return tensor
        gathered = tensor.new_empty(self.size * len(tensor), tensor.shape[1])
        self.collectives.all_gather(tensor, gathered)
        return gathered.unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1)

    def smallest(self, value: int) -> int:
        """It waits for all ranks, so it has no place in a step."""
        return self.collectives.smallest(value) if self.collectives else value
