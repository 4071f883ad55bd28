"""A device for the scheduler's tests. Each KV cell holds a hash of its whole prefix."""

import copy
from collections import defaultdict

from minisgl.core.plan import NEWEST, REJECTED, StepResult

VOCAB = 4  # few tokens, so that prefixes collide and stop ids come up


def chain(prefix_hash, token):
    return hash((prefix_hash, token))


def next_token(prefix_hash, noise_key):
    return hash((prefix_hash, noise_key, 1)) % VOCAB


def oracle(request, max_seq_len):
    """The output and the finish reason of a request that runs alone, without a cache."""
    state, output = 0, []
    for token in request.prompt:
        state = chain(state, token)
    while True:
        output.append(next_token(state, request.noise_key))
        state = chain(state, output[-1])
        if output[-1] in request.stop_ids:
            return output, "stop"
        if len(output) == request.params.max_tokens or len(request.prompt) + len(output) == max_seq_len:
            return output, "length"


class FakeDevice:
    def __init__(self, capacity):
        self.capacity = capacity
        self.cells = {}
        self.tables = {}
        self.newest = {}
        self.joins = {}
        self.draft_cells = {}
        self.shares_cells = False  # rows of the draft may each compute a prefix that they share

    def run(self, plan):
        for join in plan.joins:
            self.joins[join.slot] = join
            self.tables[join.slot] = {}
            self.newest.pop(join.slot, None)
        for write in plan.page_writes:
            self.tables[write.slot].update(enumerate(write.pages, write.start))

        proposals = plan.proposals or [NEWEST] * plan.num_decodes
        if plan.draft_steps:
            proposals = self.draft(plan) or proposals
        assert len(set(plan.slots)) == len(plan.slots) - len(proposals) + proposals.count(NEWEST)
        drawn = self.compute(plan, proposals)
        results = []
        for row, (slot, token) in enumerate(zip(plan.slots, drawn, strict=False)):
            proposed = proposals[row] if row < plan.num_decodes else NEWEST
            results.append(token if proposed == NEWEST or results[-1] == proposed else REJECTED)
            if results[-1] != REJECTED:
                self.newest[slot] = token
        return StepResult(results)

    def draft(self, plan):
        """It is the model itself, on a cache of its own, but it slips now and then."""
        draft, drafted = copy.copy(self), defaultdict(list)
        draft.cells, draft.newest, draft.shares_cells = self.draft_cells, {}, True
        for step in plan.draft_steps:
            for slot, length, token in zip(
                step.slots, step.lengths, draft.compute(step, [NEWEST] * step.num_decodes), strict=False
            ):
                draft.newest[slot] = token if length % 5 else 0
                drafted[slot].append(draft.newest[slot])
        rows = zip(plan.slots, plan.proposals, strict=False)
        return [
            token if token == NEWEST or not drafted[slot] else drafted[slot].pop(0) for slot, token in rows
        ]

    def compute(self, plan, proposals):
        """The token that each sampled row draws."""
        prompt_tokens, written = iter(plan.prompt_tokens), set()
        for row, (slot, count, length) in enumerate(zip(plan.slots, plan.counts, plan.lengths, strict=True)):
            assert count >= 1
            for position in range(length - count, length):
                token = proposals[row] if row < plan.num_decodes else next(prompt_tokens)
                token = self.newest[slot] if token == NEWEST else token
                cell, content = self.cell(slot, position), (token, chain(self.state(slot, position), token))
                agrees = self.shares_cells and self.cells.get(cell) == content
                assert cell not in written or agrees, "two rows write one cell in one step"
                written.add(cell)
                self.cells[cell] = content
        assert next(prompt_tokens, None) is None

        for prefix in plan.shared_prefixes:
            assert all(row < plan.num_decodes and prefix.length < plan.lengths[row] for row in prefix.rows)
            assert len({self.state(plan.slots[row], prefix.length) for row in prefix.rows}) == 1

        # As on a real device, every row reads after all rows have written.
        states = [self.read(slot, length) for slot, length in zip(plan.slots, plan.lengths, strict=True)]
        sampled = zip(plan.slots[: plan.num_sampled], states, strict=False)
        return [next_token(state, self.joins[slot].noise_key) for slot, state in sampled]

    def cell(self, slot, position):
        index, offset = divmod(position, self.capacity.page_size)
        page = self.tables[slot][index]
        assert 0 <= page < self.capacity.num_pages
        return page, offset

    def state(self, slot, length):
        return self.cells[self.cell(slot, length - 1)][1] if length else 0

    def read(self, slot, length):
        state = 0
        for position in range(length):
            token, stored = self.cells[self.cell(slot, position)]
            state = chain(state, token)
            assert stored == state, "a cell holds the KV of another prefix"
        return state
