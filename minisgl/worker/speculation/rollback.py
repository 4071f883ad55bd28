"""Rolls a hybrid's recurrent states back to the last accepted token.

A request's rows must update its state in order, so in a step with draft tokens the prefill kernel takes them
as one row, and the decode kernel gets the padding block. The row leaves a snapshot before each draft token.
"""

import numpy as np
import torch
from torch import Tensor

from minisgl.core.plan import MAX_DRAFTING_REQUESTS, MAX_ROW_SNAPSHOTS, Capacity
from minisgl.worker.speculation.draft_rows import DraftRows
from minisgl.worker.transfer import stage, upload
from minisgl_kernels.recurrent.rows import RecurrentPlan, StateRows


class Rollback:
    def __init__(self, capacity: Capacity, memory: Tensor, blocks: Tensor) -> None:
        """`memory` is [blocks, bytes], and `blocks` has each slot's. Graphs read the tensors made here."""
        self.memory, self.padding_block, self.spare_slot = memory, capacity.num_states, capacity.num_slots
        self.decode_blocks, count = blocks.clone(), min(capacity.num_slots, MAX_DRAFTING_REQUESTS)
        snapshots = blocks.new_zeros(len(blocks), MAX_ROW_SNAPSHOTS, 2)
        slots, lengths, starts = (
            blocks.new_full((count,), self.spare_slot),
            blocks.new_zeros(count),
            blocks.new_zeros(count + 1),
        )
        self.rows = StateRows(blocks, snapshots, slots, lengths, starts)

    def reroute(self, plan: RecurrentPlan) -> RecurrentPlan:
        if not plan.decodes:
            return plan
        return RecurrentPlan(plan.decodes._replace(blocks=self.decode_blocks), plan.prefills, self.rows)

    def prepare(self, requests: list[DraftRows], lengths: Tensor) -> None:
        """Call this before every step's forward pass. `lengths` has each decode row's."""
        rows, device = self.rows, self.memory.device
        rows.lengths.zero_()
        if not requests:
            self.decode_blocks.copy_(rows.blocks)
            rows.starts.zero_()
            return
        self.decode_blocks.fill_(self.padding_block)
        padding, end = len(rows.slots) - len(requests), requests[-1].row + requests[-1].num_drafts + 1
        rows.slots.copy_(
            stage([one.slot for one in requests] + [self.spare_slot] * padding, device), non_blocking=True
        )
        rows.starts.copy_(
            stage([one.row for one in requests] + [end] * (padding + 1), device), non_blocking=True
        )
        rows.lengths[: len(requests)] = lengths[rows.starts[1 : len(requests) + 1] - 1]
        # For each draft token: its slot, its place among that request's, the row before it, and a block.
        places = [(one.slot, index, one.row + index) for one in requests for index in range(one.num_drafts)]
        table = np.column_stack([places, self.padding_block + 1 + np.arange(len(places))]).astype(np.int32)
        slots, indices, before, blocks = upload(table, device).unbind(1)
        rows.snapshots.zero_()[slots, indices] = torch.stack([lengths[before], blocks], dim=1)

    def restore(self, requests: list[DraftRows], num_rejected: Tensor) -> None:
        """Copies the right snapshot over each state. `num_rejected` is by slot, and stays on the device."""
        end = self.padding_block + 1
        for slot, _, num_drafts in requests:
            if num_drafts:
                end += num_drafts
                rejected, own = num_rejected[slot : slot + 1], self.rows.blocks[slot : slot + 1]
                source = own.where(rejected == 0, end - rejected)
                # As 64-bit words, which the indexing kernels move much faster than bytes.
                words = self.memory.view(torch.int64)
                words.index_copy_(0, own.long(), words.index_select(0, source))
