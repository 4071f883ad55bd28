"""The cache of a hybrid model: KV pages for its attention layers, and state blocks for its recurrent ones.

A block holds one sequence's state in all recurrent layers. A running sequence updates its block in place, so
a prefix can be reused only where a copy of the state was kept: a snapshot, which hangs on a radix node.
Running sequences and snapshots share one pool of blocks, so few requests leave room for many snapshots.

Idle snapshots are evicted in LRU order, but those that are replaced or unlikely to be used go first:

    Taken                         For                       In a crowded pool      Goes first
    just before a prompt's end    the next turn             taken                  once a later turn has run
    where prompts part            a shared system prompt    if three part there    never
    at a prompt's last page       the other choices         skipped                unless a choice resumes
    at intervals in a reply       a turn that keeps it      skipped                once it is replaced
"""

from dataclasses import dataclass

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity, StateWrite, StepPlan
from minisgl.kvcache.cache import REWRITTEN_TOKENS, Allocation, Hit, KVCache
from minisgl.kvcache.page_pool import PagePool
from minisgl.kvcache.radix_tree import RadixTree

# Nobody knows in advance where a reply ends, so its snapshot is renewed after this many tokens.
_REPLY_INTERVAL = 32
_SNAPSHOTS_PER_TURN = 3  # its prompt's, its reply's, and one to spare because turns differ in length


class Snapshots:
    """Which block holds the state after each radix node's tokens."""

    def __init__(self, tree: RadixTree) -> None:
        self.tree = tree
        self.blocks: dict[int, int] = {}  # by node
        self.owners: dict[int, int] = {}  # each block's node
        self.shared: set[int] = set()  # blocks whose prefix more than one sequence has had

    def attach(self, node: int, block: int, is_shared: bool) -> None:
        self.blocks[node], self.owners[block] = block, node
        self.tree.retain(node)
        if is_shared:
            self.shared.add(block)

    def evict(self, block: int, /) -> None:
        self.shared.discard(block)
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
        if row.start >= allocation.prompt_length:
            # With draft tokens, the state before a step is not known to be that of `row.start`.
            if not row.start % self._interval and not self.capacity.max_draft_tokens:
                self._snapshot_reply(plan, allocation, row.start)
            return
        state = self.states[allocation]
        if not state.has_run:
            self._resume(plan, allocation, state)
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
        self.blocks.release([state.block, *state.snapshot])
        super().release(allocation, tokens, num_computed)

    def flush(self) -> None:
        super().flush()
        self.blocks.evict_all()

    @property
    def _is_crowded(self) -> bool:
        """Whether more snapshots for each turn would evict the one that its next turn needs."""
        return self.blocks.num_available <= _SNAPSHOTS_PER_TURN * len(self.states)

    def _resume(self, plan: StepPlan, allocation: Allocation, state: SequenceState) -> None:
        """Copies a hit's snapshot into the sequence's own block, and lets go of the snapshot."""
        if not state.snapshot:
            return
        block = state.snapshot.pop()
        plan.state_copies.append((block, state.block))  # copies run in order, before anything overwrites it
        self.blocks.release([block])
        if self._turn_end(allocation) > allocation.num_hit_tokens:  # this turn replaces the earlier ones
            on_path = [self.snapshots.blocks.get(node) for node in allocation.nodes]
            replaced = [one for one in on_path if one is not None and one not in self.snapshots.shared]
            self.blocks.retain(replaced)
            self.blocks.release(replaced, evict_first=True)
        self.snapshots.shared.add(block)

    def _snapshot_prompt(self, allocation: Allocation, row: range) -> list[tuple[int, int]]:
        """Takes blocks for the places in a prefill row where later requests are likely to resume."""
        points = {self._turn_end(allocation): False}  # each length, and whether it is evicted first
        if self._is_worth_sharing(allocation):
            points[allocation.num_known_tokens] = False
        if not self._is_crowded:  # for the other choices, whom it saves only a few tokens
            points.setdefault((allocation.prompt_length - 1) // self.page_size * self.page_size, True)

        snapshots = []
        for length, evict_first in points.items():
            if row.start < length <= row.stop and (taken := self._take(allocation, length)):
                self._unwritten[taken[0]] = evict_first
                snapshots.append((length, taken[0]))
        return snapshots

    def _is_worth_sharing(self, allocation: Allocation) -> bool:
        """Whether to take a snapshot where this prompt parts from others, as after a system prompt."""
        known, index = allocation.num_known_tokens, allocation.num_known_tokens // self.page_size - 1
        if known <= allocation.num_hit_tokens + self._slack or index >= len(allocation.nodes):
            return False
        # A turn that has lost its snapshot also parts from a prompt, its own last one, but nobody follows it.
        return not self._is_crowded or self.tree.num_branches(allocation.nodes[index]) > 2

    def _turn_end(self, allocation: Allocation) -> int:
        """Where the next turn resumes, if its template rewrites the end of this prompt."""
        return (allocation.prompt_length - REWRITTEN_TOKENS) // self.page_size * self.page_size

    def _snapshot_reply(self, plan: StepPlan, allocation: Allocation, length: int) -> None:
        """Copies a decoding sequence's state as it is before this step, in place of its last snapshot."""
        state = self.states[allocation]
        taken = [] if self._is_crowded else self._take(allocation, length)
        plan.state_copies += [(state.block, block) for block in taken]
        self.blocks.release(state.snapshot, evict_first=True)
        state.snapshot = taken

    def _take(self, allocation: Allocation, length: int) -> list[int]:
        """Takes a block for the snapshot after `length` tokens, unless it exists or there is no room."""
        index = length // self.page_size - 1
        if index >= len(allocation.nodes) or allocation.nodes[index] in self.snapshots.blocks:
            return []
        if not self.blocks.num_available:
            return []
        taken = self.blocks.take(1)
        self.snapshots.attach(allocation.nodes[index], taken[0], length <= allocation.num_known_tokens)
        return taken

    def _snapshot_of(self, allocation: Allocation) -> list[int]:
        """The block that a hit resumes from, or none if the hit is empty."""
        return [self.snapshots.blocks[node] for node in allocation.nodes[-1:]]

    def _back_off(self, nodes: list[int], pages: list[list[int]], count: int) -> int:
        count = super()._back_off(nodes, pages, count)
        while count and nodes[count - 1] not in self.snapshots.blocks:
            count -= 1
        return count
