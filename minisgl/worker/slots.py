"""What the device remembers of each slot, and how a plan's rows are sent to it."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from minisgl.attention.backend import Rows
from minisgl.core.plan import Capacity, PageWrite, StepPlan
from minisgl.worker.device import upload
from minisgl_kernels.rows import PagedRows

_NEWEST = -1  # in place of a token that the device takes from `SlotTables.newest`


class SlotTables:
    """One spare slot, which points at one spare page, takes the rows that pad a CUDA graph."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.spare_slot = capacity.num_slots
        self.page_size = capacity.page_size
        shape = (capacity.num_slots + 1, -(-capacity.max_seq_len // capacity.page_size))
        self.page_table = torch.full(shape, capacity.num_pages, dtype=torch.int32, device=device)
        self.newest = torch.zeros(capacity.num_slots + 1, dtype=torch.int32, device=device)

    def write_pages(self, writes: list[PageWrite]) -> None:
        slots: list[int] = []
        indices: list[int] = []
        pages: list[int] = []
        for write in writes:
            slots += [write.slot] * len(write.pages)
            indices += range(write.start, write.start + len(write.pages))
            pages += write.pages
        if pages:
            columns = upload(slots + indices + pages, self.page_table.device).view(3, -1)
            self.page_table[columns[0], columns[1]] = columns[2]


@dataclass(frozen=True)
class StepLayout:
    """A plan's rows, and where they lie in the one buffer that carries them to the device."""

    slots: list[int]
    lengths: list[int]
    starts: list[int]
    tokens: list[int]
    num_decodes: int
    in_graph: bool = False

    @classmethod
    def of(cls, plan: StepPlan) -> "StepLayout":
        starts = [0, *itertools.accumulate(plan.counts)]
        tokens = [_NEWEST] * plan.num_decodes + plan.prompt_tokens
        return cls(plan.slots, plan.lengths, starts, tokens, plan.num_decodes)

    @classmethod
    def padded(cls, plan: StepPlan, size: int, spare_slot: int) -> "StepLayout":
        """For a plan of decodes only."""
        padding = size - len(plan.slots)
        slots, lengths = plan.slots + [spare_slot] * padding, plan.lengths + [1] * padding
        return cls(slots, lengths, list(range(size + 1)), [_NEWEST] * size, size, in_graph=True)

    def pack(self) -> list[int]:
        return self.slots + self.lengths + self.starts + self.tokens

    def unpack(self, packed: Tensor, page_table: Tensor) -> tuple[Tensor, PagedRows]:
        """The tokens and the rows, as views of the buffer on the device."""
        count = len(self.slots)
        slots, lengths, starts, tokens = packed.split_with_sizes([count, count, count + 1, len(self.tokens)])
        return tokens, PagedRows(page_table, slots, lengths, starts)

    def part(self, paged: PagedRows, first: int, last: int, page_size: int) -> Rows:
        """The rows from `first` up to `last`."""
        table, slots, lengths, starts = paged
        views = PagedRows(table, slots[first:last], lengths[first:last], starts[first : last + 1])
        return Rows(views, self.lengths[first:last], self.starts[first : last + 1], page_size, self.in_graph)
