"""What the device remembers of each slot."""

import copy

import torch

from minisgl.core.plan import Capacity, PageWrite
from minisgl.worker.device import stage, upload


class SlotTables:
    """One spare slot, which points at one spare page, takes the rows that pad a CUDA graph."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.spare_slot = capacity.num_slots
        self.page_size = capacity.page_size
        shape = (capacity.num_slots + 1, -(-capacity.max_seq_len // capacity.page_size))
        self.page_table = torch.full(shape, capacity.num_pages, dtype=torch.int32, device=device)
        self.newest = torch.zeros(capacity.num_slots + 1, dtype=torch.int32, device=device)

    def for_draft(self) -> "SlotTables":
        """The same pages, and newest tokens of its own."""
        tables = copy.copy(self)
        tables.newest = torch.zeros_like(self.newest)
        return tables

    def write_pages(self, writes: list[PageWrite]) -> None:
        if len(writes) == 1:  # a plain copy is quicker to launch, and a lone stream may be waiting for it
            (write,) = writes
            cells = self.page_table[write.slot, write.start : write.start + len(write.pages)]
            cells.copy_(stage(write.pages, cells.device), non_blocking=True)
            return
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
