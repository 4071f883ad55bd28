"""Any order of calls, with speculation or without, gives each request the output that it has alone."""

from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from minisgl.core import SamplingParams
from minisgl.core.messages import Admitted, Request
from minisgl.core.plan import Capacity
from minisgl.scheduler import shared_prefixes
from minisgl.scheduler.scheduler import Scheduler
from minisgl.speculation.speculation import Speculation
from tests.fake_device import VOCAB, FakeDevice, oracle

tokens = st.lists(st.integers(0, VOCAB - 1), max_size=10)


@pytest.fixture(autouse=True)
def short_prefixes_are_shared(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_TOKENS", 2)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_TOKENS", 1)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 2, 4]),
        pool_tokens=st.integers(8, 40),
        slots=st.integers(1, 5),
        chunk=st.integers(1, 24),
        mixed_chunk=st.integers(1, 24),
        depth=st.integers(1, 3),
        radix=st.sampled_from([True, True, False]),
        algorithm=st.sampled_from([None, None, "ngram", "draft"]),
    )
    def start(self, page_size, pool_tokens, slots, chunk, mixed_chunk, depth, radix, algorithm):
        pages = pool_tokens // page_size
        context = min(28, pages * page_size)
        self.capacity = Capacity(pages, page_size, slots, context, chunk, min(chunk, mixed_chunk), 6, 0.02)
        self.speculation = algorithm and Speculation(algorithm, self.capacity)
        self.depth = depth
        self.scheduler = Scheduler(self.capacity, radix)
        self.device = FakeDevice(self.capacity)
        self.results = deque()
        self.requests, self.outputs, self.ended = [], {}, set()

    @rule(
        parent=st.integers(0, 20),
        keep=st.integers(0, 20),
        tail=tokens,
        max_tokens=st.none() | st.integers(1, 12),
        stops=st.booleans(),
        noise_key=st.integers(0, 1),
        salt=st.sampled_from(["", "", "", "other"]),
    )
    def add(self, parent, keep, tail, max_tokens, stops, noise_key, salt):
        # Most prompts continue an earlier request's prompt and output, as chats do.
        earlier = self.requests[parent % len(self.requests)] if self.requests else None
        head = (earlier.prompt + self.outputs.get(earlier.id, []))[:keep] if earlier else []
        params, stop_ids = SamplingParams(max_tokens=max_tokens), frozenset([0] if stops else [])
        request = Request(
            len(self.requests), head + tail or [1], params, noise_key, stop_ids, cache_salt=salt
        )
        self.requests.append(request)
        admitted = isinstance(self.scheduler.add(request), Admitted)
        assert admitted == (len(request.prompt) < self.capacity.max_seq_len)
        if admitted:
            self.outputs[request.id] = []

    @rule(request_id=st.integers(0, 12))
    def abort(self, request_id):
        last = self.scheduler.abort(request_id)
        assert (last is not None) == (request_id in self.outputs and request_id not in self.ended)
        if last:
            self.record(last)

    @precondition(lambda self: len(self.results) < self.depth)
    @rule()
    def plan(self):
        self.submit()

    def submit(self):
        plan = self.speculation.plan(self.scheduler) if self.speculation else self.scheduler.plan()
        if plan is None:
            assert self.results or self.scheduler.is_idle, "work is waiting, and nothing will ever run"
            return False
        capacity = self.capacity
        budget = capacity.max_mixed_step_tokens if plan.num_decodes else capacity.max_prefill_tokens
        assert len(plan.prompt_tokens) <= budget
        self.results.append(self.device.run(plan))
        return True

    @precondition(lambda self: self.results)
    @rule()
    def commit(self):
        for output in (outputs := self.scheduler.commit(self.results.popleft())):
            self.record(output)
        if self.speculation:
            self.speculation.learn(outputs)

    @rule(steps=st.integers(1, 6))
    def run(self, steps):
        for _ in range(steps):
            while len(self.results) < self.depth and self.submit():
                pass
            if self.results:
                self.commit()
            self.each_page_has_one_owner()

    @precondition(lambda self: len(self.requests) % 4 == 3)
    @rule()
    def reset(self):
        for failure in self.scheduler.crashed():
            assert failure.id not in self.ended
            self.ended.add(failure.id)
        self.device = FakeDevice(self.capacity)
        self.results.clear()

    @rule()
    def flush_cache(self):
        self.scheduler.flush_cache()
        assert not self.scheduler.pool.tree.idle

    def record(self, output):
        assert output.id not in self.ended, "an event after the last one"
        so_far = self.outputs[output.id]
        so_far += output.token_ids
        expected, reason = oracle(self.requests[output.id], self.capacity.max_seq_len)
        assert so_far == expected[: len(so_far)]
        if output.finish_reason != "abort":
            assert output.finish_reason == (reason if so_far == expected else None)
        if output.finish_reason:
            self.ended.add(output.id)

    @invariant()
    def each_page_has_one_owner(self):
        pool, leases = self.scheduler.pool, self.scheduler.running.values()
        private = [page for lease in leases for page in lease.pages[lease.num_shared_pages :]]
        assert sorted([*pool.free, *pool.tree.edges, *private]) == list(range(self.capacity.num_pages))
        shared = Counter(page for lease in leases for page in lease.pages[: lease.num_shared_pages])
        assert pool.tree.locks == shared
        assert set(pool.tree.idle) == set(pool.tree.edges) - set(shared)
        assert all(isinstance(parent, str) or parent in pool.tree.edges for parent, _ in pool.tree.children)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(5000):
            if self.scheduler.is_idle:
                break
            self.run(1)
        assert self.ended == set(self.outputs)
        assert self.scheduler.pool.num_available == self.capacity.num_pages
        assert sorted(self.scheduler.free_slots) == list(range(self.capacity.num_slots))


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=300, stateful_step_count=40, deadline=None, derandomize=True)
