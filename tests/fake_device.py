"""A device for the scheduler's tests. The KV of each token is a hash of its whole prefix."""

from collections import Counter, defaultdict, deque

from msgspec.structs import replace

from minisgl.core.messages import Request
from minisgl.core.plan import MAX_ROW_SNAPSHOTS, NEWEST, REJECTED, Masks, StepResult

VOCAB = 4  # few tokens, so that prefixes collide and stop ids come up


def chain(prefix_hash, token):
    return hash((prefix_hash, token))


def embedding_of(digest, row):
    return VOCAB + 100 * digest[0] + row


def next_token(prefix_hash, noise_key, banned=None):
    token = hash((prefix_hash, noise_key, 1)) % VOCAB
    return (token + 1) % VOCAB if token == banned else token


def banned_after(output):
    """The one rule of `FakeGrammars`. It depends on every token so far, so a stale mask is a wrong one."""
    return (sum(output) + len(output)) % VOCAB


def oracle(request, max_seq_len):
    """The output and the finish reason of a request that runs alone, without a cache."""
    state, output = int(request.adapter or 0), []
    rows = {one.start + row: (one.digest, row) for one in request.images for row in range(one.length)}
    for position, token in enumerate(request.prompt):
        token = embedding_of(*rows[position]) if position in rows else token
        state = chain(state, token)
    while True:
        output.append(next_token(state, request.noise_key, banned_after(output) if request.grammar else None))
        state = chain(state, output[-1])
        if output[-1] in request.stop_ids:
            return output, "stop"
        if len(output) == request.params.max_tokens or len(request.prompt) + len(output) == max_seq_len:
            return output, "length"


class FakeGrammars:
    """Stands in for llguidance. A row's mask is one byte: the token that it bans."""

    def __init__(self):
        self.compiling, self.matchers = {}, {}

    def submit(self, request: Request, grammar):
        self.compiling[request.id] = request

    def compiled(self):
        while self.compiling:
            request = self.compiling.pop(next(iter(self.compiling)))
            self.matchers[request.id] = []
            yield request

    def forget(self, request_id):
        self.compiling.pop(request_id, None)
        self.matchers.pop(request_id, None)

    def advance(self, output):
        self.matchers.get(output.id, []).extend(output.token_ids)

    def masks(self, requests):
        rows = [row for row, id in requests.items() if id in self.matchers]
        return Masks(rows, bytes(banned_after(self.matchers[requests[row]]) for row in rows)), []


class FakeDevice:
    """An `Executor` that checks every read. `run` takes a plan without masks to its result at once."""

    def __init__(self, capacity, drafts=False):
        """With `drafts`, it has a drafter, which overwrites the plans' draft tokens."""
        self.capacity, self.drafts, self.num_rejected = capacity, drafts, Counter()
        self.kv = {}  # by page and offset, which all cache groups share
        self.tables = {}
        self.newest = {}
        self.joins = {}
        self.draft_kv = {}
        self.encoded = {}  # each image's length, by its digest
        self.blocks, self.state_writes = {}, {}  # a recurrent state is a length and the hash of that prefix
        self.results, self.unsampled = deque(), None
        self.is_slow = False

    def run(self, plan):
        self.submit(plan)
        return self.results.pop()

    def submit(self, plan):
        assert not self.unsampled, "a plan has overtaken the masks of the one before"
        capacity = self.capacity
        budget = capacity.max_mixed_step_tokens if plan.num_decodes else capacity.max_prefill_tokens
        assert len(plan.prompt_tokens) < budget + capacity.min_chunk_tokens
        for join in plan.joins:
            self.joins[join.slot] = join
            self.tables[join.slot] = [{} for _ in capacity.windows]
            self.newest.pop(join.slot, None)
        assert len({self.joins[slot].adapter for slot in plan.slots} - {""}) <= capacity.max_adapters
        for write in plan.page_writes:
            self.tables[write.slot][write.group].update(enumerate(write.pages, write.start))

        if plan.images:
            plan = self.splice(plan)
        if plan.follows_drafts:
            decodes = zip(plan.slots[: plan.num_decodes], plan.lengths, strict=False)
            exact = [length - self.num_rejected[slot] for slot, length in decodes]
            plan = replace(plan, lengths=exact + plan.lengths[plan.num_decodes :])
        draft_tokens = self.draft(plan) if self.drafts else plan.draft_tokens
        draft_tokens = draft_tokens or [NEWEST] * plan.num_decodes
        assert len(set(plan.slots)) == len(plan.slots) - len(draft_tokens) + draft_tokens.count(NEWEST)
        self.unsampled = plan, draft_tokens, self.compute(plan, draft_tokens)
        if capacity.num_states:
            assert self.recur(plan, draft_tokens) == self.unsampled[2], (
                "the state and the KV hold different prefixes"
            )
        if not plan.awaits_masks:
            self.submit_masks(Masks([], b""))

    def submit_masks(self, masks):
        (plan, draft_tokens, states), self.unsampled = self.unsampled, None
        banned, results = dict(zip(masks.rows, masks.bits, strict=True)), []
        for row, (slot, state) in enumerate(zip(plan.slots, states, strict=False)):
            token = next_token(state, self.joins[slot].noise_key, banned.get(row))
            proposed = draft_tokens[row] if row < plan.num_decodes else NEWEST
            results.append(token if proposed == NEWEST or results[-1] == proposed else REJECTED)
            if results[-1] != REJECTED:
                self.newest[slot] = token
        if plan.draft_tokens:
            self.num_rejected = Counter(
                slot for slot, one in zip(plan.slots, results, strict=False) if one == REJECTED
            )
        for slot, count in (
            self.num_rejected.items() if plan.draft_tokens and self.capacity.num_states else ()
        ):
            self.blocks[self.state_writes[slot].block] = self.steps[slot][-count - 1]
        if self.capacity.key_shift:
            self.follow(plan, results)
        self.results.append(StepResult(results))

    def wait(self, seconds):
        return bool(self.results) and not self.is_slow

    def collect(self):
        return self.results.popleft()

    def splice(self, plan):
        """The plan with the rows of its images in place of their placeholders."""
        work, limits, tokens = plan.images, self.capacity.images, list(plan.prompt_tokens)
        assert (
            sum(image.length for image in work.encoded)
            <= max(limits.budget, limits.max_tokens) + limits.max_tokens
        )
        assert not any(image.inputs for join in plan.joins for image in join.images)
        self.encoded = {digest: length for digest, length in self.encoded.items() if digest in work.kept}
        self.encoded |= {image.digest: image.length for image in work.encoded if image.inputs}
        assert sum(self.encoded.values()) <= limits.cache_tokens
        for splice in work.splices:
            row, rows = (
                plan.slots.index(splice.slot),
                range(splice.first_row, splice.first_row + splice.count),
            )
            assert rows.stop <= self.encoded[splice.digest]
            assert rows.stop == self.encoded[splice.digest] or not limits.bidirectional
            first = sum(plan.counts[plan.num_decodes : row + 1]) - plan.lengths[row] + splice.position
            tokens[first : first + splice.count] = [embedding_of(splice.digest, one) for one in rows]
        return replace(plan, prompt_tokens=tokens)

    def draft(self, plan):
        """It is the model itself, but it slips now and then."""
        tokens = []
        for slot, length, token in zip(plan.slots, plan.lengths, plan.draft_tokens, strict=False):
            if token == NEWEST:
                state = chain(self.state(0, slot, length - 1), self.newest[slot])
            else:
                token = next_token(state, self.joins[slot].noise_key) if length % 5 else 0
                state = chain(state, token)
            tokens.append(token)
        return tokens

    def follow(self, plan, results):
        """A drafter's KV at a position is the next token. A cached page must have this request's own."""
        ahead, unsampled, start = [], iter(plan.next_tokens), 0
        for row, (slot, count, end) in enumerate(zip(plan.slots, plan.counts, plan.lengths, strict=True)):
            own = plan.prompt_tokens[start : start + count] if row >= plan.num_decodes else []
            start += len(own)
            following = [*own[1:], results[row] if row < plan.num_sampled else next(unsampled)]
            self.draft_kv |= {self.place(0, slot, at): one for at, one in enumerate(following, end - count)}
            ahead += [(slot, end)] if following[-1] != REJECTED else []
        for slot, end in ahead if not self.capacity.images else ():
            for position in range(1, end):
                *_, before, state = self.kv[self.place(0, slot, position)]
                assert chain(before, self.draft_kv[self.place(0, slot, position - 1)]) == state

    def compute(self, plan, draft_tokens):
        """The hash of each sampled row's whole prefix, on which all cache groups must agree."""
        states = [self.run_group(group, plan, draft_tokens) for group in range(len(self.capacity.windows))]
        assert all(one == states[0] for one in states), "the cache groups hold different prefixes"
        return states[0][: plan.num_sampled]

    def recur(self, plan, draft_tokens):
        """Updates each row's recurrent state in place. Returns the sampled rows' hashes."""
        for source, target in plan.state_copies:
            self.blocks[target] = self.blocks[source]
        self.state_writes |= {write.slot: write for write in plan.state_writes}
        prompt_tokens, written, hashes = iter(plan.prompt_tokens), [], []
        self.steps = defaultdict(list)  # each slot's state after each of its rows, to roll back to
        for row, (slot, count, end) in enumerate(zip(plan.slots, plan.counts, plan.lengths, strict=True)):
            write, is_decode = self.state_writes[slot], row < plan.num_decodes
            assert len(write.snapshots) <= MAX_ROW_SNAPSHOTS
            token = draft_tokens[row] if is_decode else NEWEST
            if token == NEWEST:
                length, state = self.blocks[write.block] if end > count else (0, self.state(0, slot, 0))
            else:
                length, state = written.pop()[1]
            assert length == end - count, "a block holds the state of another length"
            for position in range(length + 1, end + 1):
                own = token if token != NEWEST else self.newest[slot] if is_decode else next(prompt_tokens)
                state = chain(state, own)
                targets = [block for at, block in write.snapshots if at == position and not is_decode]
                written += [(block, (position, state)) for block in targets]
            written.append((write.block, (end, state)))
            hashes.append(state)
            self.steps[slot].append((end, state))
        assert len(dict(written)) == len(written), "two rows write one block in one step"
        assert all(0 <= block < self.capacity.num_states for block, _ in written)
        self.blocks.update(written)
        return hashes[: plan.num_sampled]

    def run_group(self, group, plan, draft_tokens):
        prompt_tokens, written = iter(plan.prompt_tokens), set()
        tokens = [
            draft_tokens[row : row + 1]
            if row < plan.num_decodes
            else [next(prompt_tokens) for _ in range(count)]
            for row, count in enumerate(plan.counts)
        ]
        assert next(prompt_tokens, None) is None and all(tokens)
        # A row may go on from a prefix that a later row computes, so they are taken by position.
        rows = zip(plan.slots, plan.lengths, tokens, strict=True)
        new = [(end - len(row) + at, slot, token) for slot, end, row in rows for at, token in enumerate(row)]
        for position, slot, token in sorted(new):
            token = self.newest[slot] if token == NEWEST else token
            before = self.state(group, slot, position)
            place, content = (
                self.place(group, slot, position),
                (group, position, before, chain(before, token)),
            )
            assert place not in written, "two rows write one place in one step"
            written.add(place)
            self.kv[place] = content

        for prefix in plan.shared_prefixes if not self.capacity.windows[group] else ():
            assert all(row < plan.num_decodes and prefix.length < plan.lengths[row] for row in prefix.rows)
            assert len({self.state(group, plan.slots[row], prefix.length) for row in prefix.rows}) == 1

        # As on a real device, every row reads after all rows have written.
        return [self.read(group, *row) for row in zip(plan.slots, plan.counts, plan.lengths, strict=True)]

    def place(self, group, slot, position):
        index, offset = divmod(position, self.capacity.page_size)
        page = self.tables[slot][group][index]
        assert 0 <= page < self.capacity.pool_size
        return page, offset

    def state(self, group, slot, length):
        """An adapter's digest is a number here, from which the hash starts."""
        return (
            self.kv[self.place(group, slot, length - 1)][-1] if length else int(self.joins[slot].adapter or 0)
        )

    def read(self, group, slot, count, length):
        """Checks all that the row's tokens attend to, and returns the hash of its whole prefix."""
        first = max(0, length - count - (self.capacity.windows[group] or length) + 1)
        state = self.kv[self.place(group, slot, first)][2] if first else self.state(group, slot, 0)
        for position in range(first, length):
            *origin, stored = self.kv[self.place(group, slot, position)]
            assert origin == [group, position, state], "a page holds the KV of another prefix or group"
            state = stored
        return state
