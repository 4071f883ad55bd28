"""What an attention backend must do."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from minisgl_kernels.rows import PagedRows


@dataclass(frozen=True)
class Rows:
    """A step's decode rows or its prefill rows. The host knows their sizes too, so nothing is read back."""

    paged: PagedRows
    lengths: list[int]
    starts: list[int]


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, *, window: int | None
    ) -> None:
        """One layer. `queries` and `out` hold all the step's tokens; only the planned rows' are touched."""


class AttentionBackend(Protocol):
    """Plans once a step, and returns what every layer then calls."""

    name: str
    works_in_graphs: bool  # whether a decode call can be captured

    def plan_decode(self, rows: Rows) -> Attend: ...

    def plan_prefill(self, rows: Rows) -> Attend: ...
