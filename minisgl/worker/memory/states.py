"""The recurrent states of a hybrid model on the device, and how much memory they get."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import MAX_ROW_SNAPSHOTS, Capacity, StepPlan
from minisgl.layers.mixers.mixer import CacheBuffer, Mixer
from minisgl.worker.layout import Columns, StepSize
from minisgl.worker.speculation.rollback import Rollback
from minisgl.worker.transfer import stage, upload
from minisgl_kernels.recurrent.rows import RecurrentPlan, StateRows

_ALIGNMENT = 256  # bytes, of each buffer in a block
_BLOCKS_PER_SLOT = 4  # a conversation's running state, and the snapshots of its last turn
_BLOCKS_FOR_FEW_SLOTS = 32  # even one slot may serve several conversations in turn


class StateCache:
    """The blocks that hold recurrent states, and each slot's block. One extra block takes padding rows."""

    def __init__(self, mixers: list[Mixer[Any]], capacity: Capacity, device: torch.device) -> None:
        """Gives each recurrent mixer its view of the blocks. A block is contiguous, so one copy moves it."""
        shape = count_all_blocks(capacity), block_bytes(mixers)
        self.memory, offset = torch.empty(shape, dtype=torch.uint8, device=device), 0
        for mixer in mixers:
            mixer.state = {}
            for name, buffer in mixer.state_layout.items():
                values = self.memory[:, offset : offset + _padded_bytes(buffer)].view(buffer.dtype)
                mixer.state[name] = values[:, : math.prod(buffer.shape)].unflatten(1, buffer.shape)
                offset += _padded_bytes(buffer)
        self.layers = [layer for layer, mixer in enumerate(mixers) if mixer.state_layout]
        self.host_blocks = np.full(capacity.num_slots + 1, capacity.num_states, dtype=np.int32)
        self.host_snapshots = np.zeros((capacity.num_slots + 1, MAX_ROW_SNAPSHOTS, 2), dtype=np.int32)
        self.blocks, self.snapshots = upload(self.host_blocks, device), upload(self.host_snapshots, device)
        self.rollback = Rollback(capacity, self.memory, self.blocks) if capacity.max_draft_tokens else None

    def prepare(self, plan: StepPlan) -> None:
        """Makes the plan's copies between blocks, and updates the tables, before its forward pass."""
        for source, target in plan.state_copies:
            self.memory[target].copy_(self.memory[source])
        for write in plan.state_writes:
            self.host_blocks[write.slot] = write.block
            self.host_snapshots[write.slot] = write.snapshots + [(0, 0)] * (
                MAX_ROW_SNAPSHOTS - len(write.snapshots)
            )
        if plan.state_writes:
            self.blocks.copy_(stage(self.host_blocks, self.blocks.device), non_blocking=True)
            self.snapshots.copy_(stage(self.host_snapshots, self.blocks.device), non_blocking=True)

    def plan(self, size: StepSize, columns: Columns[torch.Tensor]) -> RecurrentPlan:
        """Splits a step's rows for the decode kernel and the prefill kernel."""

        def rows(first: int, count: int) -> StateRows | None:
            kept, edges = slice(first, first + count), slice(first, first + count + 1)
            selected = columns.slots[kept], columns.lengths[kept], columns.starts[edges]
            return StateRows(self.blocks, self.snapshots, *selected) if count else None

        plan = RecurrentPlan(rows(0, size.decodes), rows(size.decodes, size.prefills))
        return self.rollback.reroute(plan) if self.rollback else plan


def count_all_blocks(capacity: Capacity) -> int:
    """The scheduler's, then one for padding rows, then one for each draft token of a step."""
    return capacity.num_states + 1 + capacity.max_draft_tokens


def block_bytes(mixers: list[Mixer[Any]]) -> int:
    """The size of one sequence's state in all layers. It is 0 unless the model is a hybrid."""
    return sum(_padded_bytes(buffer) for mixer in mixers for buffer in mixer.state_layout.values())


def count_blocks(room_beside: Callable[[int], int], block_size: int, wanted_slots: int) -> int:
    """How many blocks to allocate: no more than the slots can use, and two at least.

    `room_beside(n)` is the bytes for states beside the buffers of n slots. Slots that get no block need none.
    """
    most = max(_BLOCKS_FOR_FEW_SLOTS, _BLOCKS_PER_SLOT * wanted_slots)

    def blocks_beside(slots: int) -> int:
        return max(2, min(room_beside(slots) // block_size - 1, most))

    counts = range(1, wanted_slots + 1)
    return blocks_beside(bisect.bisect_left(counts, True, key=lambda n: n > slots_for(blocks_beside(n))))


def slots_for(num_blocks: int) -> int:
    """How many sequences may run at once, so that an eighth of the blocks is left for snapshots."""
    return num_blocks - cdiv(num_blocks, 8)


def _padded_bytes(buffer: CacheBuffer) -> int:
    return cdiv(buffer.num_bytes, _ALIGNMENT) * _ALIGNMENT
