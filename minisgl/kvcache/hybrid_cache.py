"""The cache of a hybrid model: KV pages for its attention layers, and state blocks for its recurrent ones.

A block holds one sequence's state in all recurrent layers. A running sequence updates its block in place, so
a prefix can be reused only where a copy of the state was kept: a snapshot, which hangs on a radix node.
Running sequences and snapshots share one pool of blocks, so few requests leave room for many snapshots.
"""

from dataclasses import dataclass

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity, StateWrite, StepPlan
from minisgl.kvcache.cache import REWRITTEN_TOKENS, Allocation, Hit, KVCache
from minisgl.kvcache.page_pool import PagePool
from minisgl.kvcache.radix_tree import RadixTree

# Nobody knows in advance where a reply ends, so its snapshot is renewed after this many tokens.
_REPLY_INTERVAL = 32
# Its prompt's and its reply's, and one to spare because turns differ in length.
_SNAPSHOTS_PER_TURN = 3


class Snapshots:
    """Which block holds the state after each radix node's tokens."""

    def __init__(self, tree: RadixTree) -> None:
        self.tree = tree
        self.blocks: dict[int, int] = {}  # by node
        self.owners: dict[int, int] = {}  # each block's node

    def attach(self, node: int, block: int) -> None:
        self.blocks[node], self.owners[block] = block, node
        self.tree.retain(node)

    def evict(self, block: int, /) -> None:
        del self.blocks[node := self.owners.pop(block)]
        self.tree.release(node)


@dataclass(slots=True)
class SequenceState:
    """The blocks that a running sequence holds."""

    block: int
    # Until its first row, the snapshot that it resumes from. While it decodes, the latest one of its reply.
    snapshot: list[int]
    has_run: bool = False


class HybridCache(KVCache):
    def __init__(self, capacity: Capacity, reuse_prefixes: bool = True) -> None:
        super().__init__(capacity, reuse_prefixes)
        self.snapshots = Snapshots(self.tree)
        self.blocks = PagePool(capacity.num_states, self.snapshots)
        self.states: dict[Allocation, SequenceState] = {}
        self._interval = cdiv(_REPLY_INTERVAL, self.page_size) * self.page_size
        # The snapshots that this step's forward pass writes, and whether each is among the first to evict.
        self._unwritten: dict[int, bool] = {}
        # Snapshots at a turn's end that nobody has resumed from. The next turn's own will replace them.
        self._turn_ends: set[int] = set()

    def match(self, salt: str, tokens: list[int], max_tokens: int) -> Hit:
        """Also makes a sequence wait for a free block, or for a snapshot that this step has yet to write."""
        hit = super().match(salt, tokens, max_tokens)
        snapshot = self._snapshot_of(hit.allocation)
        has_block = self.blocks.num_available > len(self.blocks.idle.keys() & snapshot)
        return hit._replace(is_ready=has_block and self._unwritten.keys().isdisjoint(snapshot))

    def claim(self, hit: Hit) -> Allocation:
        self.blocks.retain(snapshot := self._snapshot_of(hit.allocation))
        self.states[hit.allocation] = SequenceState(self.blocks.take(1)[0], snapshot)
        return super().claim(hit)

    def advance(
        self, plan: StepPlan, allocation: Allocation, slot: int, tokens: list[int], row: range
    ) -> None:
        """Also restores the state before a sequence's first row, and plans the snapshots of this row."""
        super().advance(plan, allocation, slot, tokens, row)
        state = self.states[allocation]
        if row.start >= allocation.prompt_length:
            if not row.start % self._interval:
                self._snapshot_reply(plan, allocation, row.start)
            return
        if not state.has_run:
            plan.state_copies += [(block, state.block) for block in state.snapshot]
            # Copies run in order, before anything can overwrite it.
            is_replaced = allocation.num_hit_tokens < self._turn_end(allocation)
            self.blocks.release(
                state.snapshot, is_replaced and not self._turn_ends.isdisjoint(state.snapshot)
            )
            self._turn_ends.difference_update(state.snapshot)
            state.snapshot = []
        snapshots = self._snapshot_prompt(allocation, row)
        if snapshots or not state.has_run:
            plan.state_writes.append(StateWrite(slot, state.block, snapshots))
        state.has_run = True

    def end_step(self) -> None:
        super().end_step()
        for block, evict_first in self._unwritten.items():
            self.blocks.release([block], evict_first)
        self._unwritten.clear()

    def release(self, allocation: Allocation, tokens: list[int], num_computed: int) -> None:
        state = self.states.pop(allocation)
        # In a crowded pool, the snapshots of replies would evict each prompt's before its next turn came.
        is_crowded = self.blocks.num_available < _SNAPSHOTS_PER_TURN * len(self.states)
        self.blocks.release([state.block, *state.snapshot], evict_first=state.has_run and is_crowded)
        super().release(allocation, tokens, num_computed)

    def flush(self) -> None:
        super().flush()
        self.blocks.evict_all()

    def _snapshot_prompt(self, allocation: Allocation, row: range) -> list[tuple[int, int]]:
        """Takes blocks for the places in a prefill row where later requests are likely to resume."""
        size, end = self.page_size, allocation.prompt_length
        points = {self._turn_end(allocation): False}
        # Where this prompt parts from another, as after a system prompt, unless that is close to its hit.
        if allocation.num_known_tokens > allocation.num_hit_tokens + self._slack:
            points[allocation.num_known_tokens] = False
        # Where its other choices resume. That saves only a few tokens, so it yields to other snapshots.
        points.setdefault((end - 1) // size * size, True)

        snapshots = []
        for length, is_optional in points.items():
            if row.start < length <= row.stop and (taken := self._take(allocation, length, is_optional)):
                self._unwritten[taken[0]] = is_optional
                snapshots.append((length, taken[0]))
        return snapshots

    def _turn_end(self, allocation: Allocation) -> int:
        """Where the next turn resumes, if its template rewrites the end of this prompt."""
        return (allocation.prompt_length - REWRITTEN_TOKENS) // self.page_size * self.page_size

    def _snapshot_reply(self, plan: StepPlan, allocation: Allocation, length: int) -> None:
        """Copies a decoding sequence's state as it is before this step, in place of its last snapshot."""
        state = self.states[allocation]
        taken = self._take(allocation, length, is_optional=True)
        plan.state_copies += [(state.block, block) for block in taken]
        self.blocks.release(state.snapshot, evict_first=True)
        state.snapshot = taken

    def _take(self, allocation: Allocation, length: int, is_optional: bool) -> list[int]:
        """Takes a block for the snapshot after `length` tokens, unless it exists or there is no room.

        Optional ones stop when half the pool is in use, or a full batch's would evict every prompt's.
        """
        index, reserved = length // self.page_size - 1, self.capacity.num_states // 2 if is_optional else 0
        if index >= len(allocation.nodes) or allocation.nodes[index] in self.snapshots.blocks:
            return []
        if self.blocks.num_available <= reserved:
            return []
        taken = self.blocks.take(1)
        self.snapshots.attach(allocation.nodes[index], taken[0])
        if length > allocation.num_known_tokens:
            self._turn_ends.update(taken)
        else:  # other prompts share it
            self._turn_ends.difference_update(taken)
        return taken

    def _snapshot_of(self, allocation: Allocation) -> list[int]:
        """The block that a hit resumes from, or none if the hit is empty."""
        return [self.snapshots.blocks[node] for node in allocation.nodes[-1:]]

    def _back_off(self, nodes: list[int], pages: list[list[int]], count: int) -> int:
        count = super()._back_off(nodes, pages, count)
        while count and nodes[count - 1] not in self.snapshots.blocks:
            count -= 1
        return count
