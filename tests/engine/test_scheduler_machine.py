"""Whatever happens to the engine's loop, each request gets the output that it has alone."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import SamplingParams
from minisgl.core.changes import Adapter, Applied, LoadAdapter, LoadTensors, UpdateWeights
from minisgl.core.images import Array, ImageLimits, PromptImage
from minisgl.core.messages import Abort, Accepted, FlushCache, Grammar, Request
from minisgl.core.plan import Capacity
from minisgl.engine.engine import Engine
from minisgl.kvcache import cache, hybrid_cache
from minisgl.kvcache.groups import longest_sequence
from minisgl.scheduler import shared_prefixes
from tests.fake_device import VOCAB, FakeDevice, FakeGrammars, oracle

tokens = st.lists(st.integers(0, VOCAB - 1), max_size=10)
PIXELS = {"pixel_values": Array("uint8", (1,), b"0")}
MAX_IMAGE_TOKENS = 5


def image_at(start, number):
    """Half of the images have the length of another."""
    return PromptImage(start, (1, 3, 3, 5, 5)[number], bytes([number]), PIXELS)


@pytest.fixture(autouse=True)
def short_prefixes_are_shared(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_TOKENS", 2)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_TOKENS", 1)
    monkeypatch.setattr(cache, "REWRITTEN_TOKENS", 2)
    monkeypatch.setattr(hybrid_cache, "REWRITTEN_TOKENS", 2)
    monkeypatch.setattr(hybrid_cache, "_REPLY_INTERVAL", 2)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 2, 4]),
        pool_tokens=st.integers(8, 40),
        slots=st.integers(1, 5),
        chunk=st.integers(1, 24),
        mixed_chunk=st.integers(1, 24),
        depth=st.integers(1, 3),
        radix=st.sampled_from([True, True, False]),
        algorithm=st.sampled_from([None, None, "ngram", "draft", "mtp"]),
        overlaps=st.sampled_from([True, True, False]),
        windows=st.lists(st.sampled_from([None, None, 2, 3, 7]), min_size=1, max_size=3),
        spare_states=st.sampled_from([0, 0, 1, 2, 5, 20]),
        images=st.builds(
            ImageLimits, st.just(MAX_IMAGE_TOKENS), st.integers(0, 9), st.integers(10, 14), st.booleans()
        ),
    )
    def start(
        self,
        page_size,
        pool_tokens,
        slots,
        chunk,
        mixed_chunk,
        depth,
        radix,
        algorithm,
        overlaps,
        windows,
        spare_states,
        images,
    ):
        capacity = Capacity(pool_tokens // page_size, page_size, slots, 0, chunk, min(chunk, mixed_chunk))
        if algorithm:
            drafts = {"max_draft_tokens": 6, "max_request_draft_tokens": 3, "row_cost": 0.02}
            capacity = replace(
                capacity, **drafts, overlaps_drafts=overlaps, key_shift=int(algorithm == "mtp")
            )
        self.drafts = algorithm in ("draft", "mtp")
        capacity = replace(capacity, windows=(None,) if self.drafts else tuple(windows))
        images = None if algorithm == "mtp" and depth > 1 else images  # the drafter's KV is checked without
        capacity = replace(capacity, num_states=slots + spare_states if spare_states else 0, images=images)
        self.capacity = replace(
            capacity, max_adapters=1 + slots % 2, max_seq_len=longest_sequence(capacity, 28)
        )
        config = Config(
            "any",
            cache_type="radix" if radix else "naive",
            speculative_algorithm=algorithm,
            speculative_draft_model_path="other" if algorithm == "draft" else None,
        )
        self.engine = Engine(config, FakeDevice(self.capacity, self.drafts), FakeGrammars())
        self.engine.depth, self.scheduler = depth, self.engine.scheduler
        self.requests, self.outputs, self.ended = [], {}, set()
        for name in "123":
            self.change(LoadAdapter(name, Adapter(name, b"", 1, {}, False)))

    def change(self, change):
        self.engine.control.apply(change, self.scheduler, lambda _: Applied())

    @rule(
        parent=st.integers(0, 20),
        keep=st.integers(0, 20),
        tail=tokens,
        max_tokens=st.none() | st.integers(1, 12),
        stops=st.booleans(),
        noise_key=st.integers(0, 1),
        salt=st.sampled_from(["", "", "", "other"]),
        grammar=st.sampled_from([None, None, Grammar("any", "regex")]),
        client=st.integers(0, 2),
        adapter=st.sampled_from(["", "", "", "", "1", "2", "3"]),
        pictures=st.just([]) | st.lists(st.integers(0, 4), max_size=3),
    )
    def add(self, parent, keep, tail, max_tokens, stops, noise_key, salt, grammar, client, adapter, pictures):
        # Most prompts continue an earlier request's prompt and output, as chats do.
        earlier = self.requests[parent % len(self.requests)] if self.requests else None
        head = (earlier.prompt + self.outputs.get(earlier.id, []))[:keep] if earlier else []
        images = [one for one in earlier.images if one.stop <= keep] if earlier else []
        for number in pictures if self.capacity.images else ():
            images.append(image_at(len(head), number))
            head = head + [0] * images[-1].length
        params, stop_ids = SamplingParams(max_tokens=max_tokens), frozenset([0] if stops else [])
        request = Request(
            len(self.requests), head + tail or [1], params, noise_key, stop_ids, images=tuple(images)
        )
        self.requests.append(
            request := replace(request, cache_salt=salt, grammar=grammar, client=client, adapter=adapter)
        )
        (event,) = self.engine.accept([request])
        assert isinstance(event, Accepted) == (len(request.prompt) < self.capacity.max_seq_len)
        if isinstance(event, Accepted):
            self.outputs[request.id] = []

    @rule(request_id=st.integers(0, 12))
    def abort(self, request_id):
        last = self.engine.accept([Abort(request_id)])
        assert len(last) == (request_id in self.outputs and request_id not in self.ended)
        self.record(last)

    @rule(steps=st.integers(1, 12), is_slow=st.sampled_from([False, False, False, True]))
    def run(self, steps, is_slow):
        self.engine.executor.is_slow = is_slow
        for _ in range(steps):
            num_done = self.engine.num_steps_done
            self.record(self.engine.step())
            has_moved = self.scheduler.in_flight or self.engine.num_steps_done > num_done
            assert has_moved or self.engine.is_idle, "work is waiting, and nothing will ever run"
            self.each_page_is_accounted_for()

    @precondition(lambda self: len(self.requests) % 4 == 3)
    @rule()
    def crash(self):
        for failure in self.engine.crashed():
            assert failure.id not in self.ended
            self.ended.add(failure.id)
        self.engine.executor = FakeDevice(self.capacity, self.drafts)
        self.change(UpdateWeights(LoadTensors(["a"], None)))  # as a trainer would

    @rule()
    def update_weights(self):
        self.engine.is_held, self.engine.executor.is_slow = True, False
        while self.scheduler.in_flight:
            self.record(self.engine.step())
        self.change(UpdateWeights(LoadTensors(["a"], None)))
        self.engine.executor.kv.clear()  # reading any of it would now fail
        self.engine.is_held = False

    @rule()
    def flush_cache(self):
        self.engine.accept([FlushCache()])
        assert not self.scheduler.cache.pool.idle

    def record(self, outputs):
        for output in outputs:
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
    def each_page_is_accounted_for(self):
        pool, tree = self.scheduler.cache.pool, self.scheduler.cache.tree
        allocations = [lease.allocation for lease in self.scheduler.running.values()]
        held = Counter(
            page
            for one in allocations
            for pages, first in zip(one.pages, one.first_held, strict=True)
            for page in pages[first:]
        )
        assert sorted([*pool.free, *pool.idle, *held]) == list(range(self.capacity.pool_size))
        assert pool.ref_counts == [held[page] for page in range(self.capacity.pool_size)]
        assert set(pool.idle) == set(tree.owners) - set(held)
        assert all(page in tree.owners for page, count in held.items() if count > 1)
        references = [parent for parent, _ in tree.children if not isinstance(parent, str)]
        references += [node for _, node in tree.owners.values()] + [
            one.nodes[-1] for one in allocations if one.nodes
        ]
        if self.capacity.num_states:
            references += self.each_block_is_accounted_for(allocations)
        assert tree.ref_counts == Counter(references) and tree.edges.keys() == tree.ref_counts.keys()

    def each_block_is_accounted_for(self, allocations):
        """Returns the nodes that have snapshots."""
        states, pool = self.scheduler.cache.states, self.scheduler.cache.blocks
        snapshots, blocks = self.scheduler.cache.snapshots, range(self.capacity.num_states)
        assert set(states) == set(allocations)
        held = Counter(block for one in states.values() for block in [one.block, *one.snapshot])
        assert sorted([*pool.free, *pool.idle, *held]) == list(blocks)
        assert pool.ref_counts == [held[block] for block in blocks]
        assert set(pool.idle) == set(snapshots.owners) - set(held)
        assert all(held[one.block] == 1 and one.block not in snapshots.owners for one in states.values())
        return list(snapshots.blocks)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(10_000):
            if self.engine.is_idle:
                break
            self.run(1, is_slow=False)
        assert self.ended == set(self.outputs) and not self.engine.constraints
        assert self.scheduler.cache.pool.num_available == self.capacity.pool_size
        assert sorted(self.scheduler.free_slots) == list(range(self.capacity.num_slots))
        assert not self.scheduler.waiting.num_running
        self.flush_cache()
        assert not self.scheduler.cache.tree.edges


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=300, stateful_step_count=40, deadline=None, derandomize=True)
