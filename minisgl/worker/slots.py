"""Per-request state on the device: the page tables (block tables) and each request's last sampled token."""

import torch
from msgspec.structs import replace

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity, PageWrite
from minisgl.worker.transfer import stage, upload


class SlotTables:
    """Tables with a row per slot. A slot is the index that a request holds while it runs.

    One extra slot, which points at one extra page, takes the rows that pad a CUDA graph.
    """

    def __init__(self, capacity: Capacity, strides: tuple[int, ...], device: torch.device) -> None:
        """Each table's page ids are multiplied by its entry of `strides`, as `KVLayout` explains."""
        self._strides = strides if max(strides) > 1 else None
        self.spare_slot = capacity.num_slots
        self.page_size = capacity.page_size
        self.max_pages = cdiv(capacity.max_seq_len, capacity.page_size)
        num_groups, num_rows = len(capacity.windows), capacity.num_slots + 1
        # Every table starts at a multiple of 16 bytes, or Triton would compile its kernels again for it.
        shape = (num_groups, cdiv(num_rows, 4) * 4, self.max_pages)
        tables = torch.full(shape, capacity.pool_size, dtype=torch.int32, device=device)
        self.page_tables = tables.unbind()  # [slots, pages] for each cache group
        for table, stride in zip(self.page_tables, strides, strict=True):
            table.mul_(stride)
        self._rows, self._entries, self._rows_per_table = tables.flatten(0, 1), tables.flatten(), shape[1]
        self.newest = torch.zeros(num_rows, dtype=torch.int32, device=device)

    def write_pages(self, writes: list[PageWrite]) -> None:
        """Apply a step's page table updates on the device."""
        if strides := self._strides:
            writes = [replace(one, pages=[page * strides[one.group] for page in one.pages]) for one in writes]
        if len(writes) == 1:  # a plain copy is quicker to launch, and a lone stream may be waiting for it
            (write,) = writes
            first = (write.group * self._rows_per_table + write.slot) * self.max_pages + write.start
            entries = self._entries[first : first + len(write.pages)]
            entries.copy_(stage(write.pages, entries.device), non_blocking=True)
            return
        rows: list[int] = []
        indices: list[int] = []
        pages: list[int] = []
        for write in writes:
            rows += [write.group * self._rows_per_table + write.slot] * len(write.pages)
            indices += range(write.start, write.start + len(write.pages))
            pages += write.pages
        if pages:
            columns = upload(rows + indices + pages, self._rows.device).view(3, -1)
            self._rows[columns[0], columns[1]] = columns[2]
