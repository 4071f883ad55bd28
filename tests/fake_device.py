"""A device for the scheduler's tests. Each KV cell holds a hash of its whole prefix."""

from minisgl.core.plan import StepResult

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

    def run(self, plan):
        for join in plan.joins:
            self.joins[join.slot] = join
            self.tables[join.slot] = {}
            self.newest.pop(join.slot, None)
        for write in plan.page_writes:
            self.tables[write.slot].update(enumerate(write.pages, write.start))

        assert len(set(plan.slots)) == len(plan.slots)
        prompt_tokens, written = iter(plan.prompt_tokens), set()
        for row, (slot, count, length) in enumerate(zip(plan.slots, plan.counts, plan.lengths, strict=True)):
            assert count >= 1
            for position in range(length - count, length):
                token = self.newest[slot] if row < plan.num_decodes else next(prompt_tokens)
                cell = self.cell(slot, position)
                assert cell not in written, "two rows write one cell in one step"
                written.add(cell)
                self.cells[cell] = (token, chain(self.state(slot, position), token))
        assert next(prompt_tokens, None) is None

        for prefix in plan.shared_prefixes:
            assert all(row < plan.num_decodes and prefix.length < plan.lengths[row] for row in prefix.rows)
            assert len({self.state(plan.slots[row], prefix.length) for row in prefix.rows}) == 1

        # As on a real device, every row reads after all rows have written.
        states = [self.read(slot, length) for slot, length in zip(plan.slots, plan.lengths, strict=True)]
        sampled = plan.slots[: plan.num_sampled]
        for slot, state in zip(sampled, states, strict=False):
            self.newest[slot] = next_token(state, self.joins[slot].noise_key)
        return StepResult([[self.newest[slot]] for slot in sampled])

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
