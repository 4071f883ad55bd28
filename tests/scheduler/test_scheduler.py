"""The scheduler's policies and its known traps, one example each."""

import random
import tracemalloc
from collections import defaultdict, deque
from unittest.mock import Mock

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import SamplingParams
from minisgl.core.messages import Choices, Rejected, Request
from minisgl.core.plan import Capacity
from minisgl.engine.engine import Engine
from minisgl.kvcache.groups import longest_sequence
from minisgl.scheduler.scheduler import Scheduler
from tests.fake_device import FakeDevice, oracle


class Bench:
    """A scheduler and a fake device, two steps deep."""

    def __init__(self, pages=64, page_size=4, slots=8, chunk=64, mixed_chunk=64, windows=(None,), states=0):
        capacity = Capacity(
            pages, page_size, slots, 0, chunk, mixed_chunk, windows=windows, num_states=states
        )
        self.capacity = replace(capacity, max_seq_len=longest_sequence(capacity, 10**6))
        self.scheduler, self.device = Scheduler(self.capacity), FakeDevice(self.capacity)
        self.results, self.plans, self.requests = deque(), [], []
        self.tokens, self.last = defaultdict(list), {}

    def add(self, prompt, max_tokens=4, stop_ids=(), salt="", client=0):
        params = SamplingParams(max_tokens=max_tokens)
        self.requests.append(
            Request(
                len(self.requests), prompt, params, 0, frozenset(stop_ids), cache_salt=salt, client=client
            )
        )
        return self.scheduler.add(self.requests[-1])

    def step(self):
        while len(self.results) < 2 and (plan := self.scheduler.plan()):
            self.plans.append(plan)
            self.results.append(self.device.run(plan))
        for output in self.scheduler.commit(self.results.popleft()):
            self.tokens[output.id] += output.token_ids
            self.last[output.id] = output

    def finish(self, without=()):
        """Runs until idle, and checks that every request got its own output and that nothing is held."""
        while not self.scheduler.is_idle:
            self.step()
        for request in self.requests:
            if request.id not in without:
                result = self.tokens[request.id], self.last[request.id].finish_reason
                assert result == oracle(request, self.capacity.max_seq_len)
        pool = self.scheduler.cache.pool
        assert sorted([*pool.free, *pool.idle]) == list(range(self.capacity.pool_size))

    def cached(self, prompt, **options):
        self.add(prompt, max_tokens=1, **options)
        self.finish()
        return self.last[len(self.requests) - 1].num_cached_tokens


def test_identical_prompts_in_one_batch_then_a_third_that_reuses_their_pages():
    bench = Bench(pages=10)
    bench.add([1, 2, 3, 1] * 2, max_tokens=3)
    bench.add([1, 2, 3, 1] * 2, max_tokens=16)
    for _ in range(4):
        bench.step()
    bench.add([2] * 13, max_tokens=8)
    bench.finish()


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench = Bench(chunk=10)
    for token in range(4):
        bench.add([1] * 32 + [token, token])
    bench.finish()
    assert sum(len(plan.prompt_tokens) for plan in bench.plans) == 32 + 4 * 2


@pytest.mark.parametrize(("length", "cached"), [(7, 4), (8, 4), (9, 8)])
def test_a_repeated_prompt_still_computes_its_last_token(length, cached):
    bench = Bench()
    assert [bench.cached([3] * length), bench.cached([3] * length)] == [0, cached]


def test_a_salt_keeps_prefixes_apart():
    bench = Bench()
    assert [bench.cached([3] * 9, salt=salt) for salt in "aab"] == [0, 8, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    bench = Bench(pages=6)
    for token in (1, 2, 1):
        bench.cached([token] * 9)
    bench.cached([3] * 9)
    assert [bench.cached([1] * 9), bench.cached([2] * 9)] == [8, 4]


def test_abort_during_prefill():
    bench = Bench(chunk=4)
    bench.add([1] * 30)
    bench.step()
    assert bench.scheduler.abort(0).finish_reason == "abort"
    bench.add([1] * 31)
    bench.finish(without=[0])
    assert not bench.tokens[0]


@pytest.mark.parametrize("abort_first", [True, False])
def test_abort_on_the_step_that_yields_eos(abort_first):
    bench = Bench()
    bench.add([1] * 6, stop_ids=range(4))
    bench.results.append(bench.device.run(bench.scheduler.plan()))
    if not abort_first:
        bench.step()
    assert (bench.scheduler.abort(0) is not None) == abort_first
    bench.finish(without=[0])
    assert len(bench.tokens[0]) == (0 if abort_first else 1)


def test_six_short_requests_share_four_large_pages():
    bench = Bench(pages=4, page_size=16)
    for token in range(6):
        bench.add([token % 4] * (token + 3), max_tokens=20)
    bench.finish()


def test_a_prompt_larger_than_the_pool_is_refused_and_blocks_nobody():
    bench = Bench(pages=4)
    refusal = bench.add([1] * 20)
    assert isinstance(refusal, Rejected) and "20 tokens" in refusal.message and "16" in refusal.message
    bench.add([1] * 15)
    bench.finish(without=[0])


def test_a_lone_request_that_outgrows_the_pool_ends_with_length():
    bench = Bench(pages=4)
    bench.add([1] * 3, max_tokens=None)
    bench.finish()
    assert (len(bench.tokens[0]), bench.last[0].finish_reason) == (13, "length")
    assert bench.scheduler.totals.preemptions == 0


def test_max_tokens_is_not_reserved_and_the_youngest_is_preempted():
    bench = Bench(pages=8)
    bench.add([1] * 3, max_tokens=28)
    bench.add([2] * 3, max_tokens=28)
    for step in range(28):
        bench.step()
        assert len(bench.tokens[0]) == step + 1
    assert 0 < len(bench.tokens[1]) < 28
    bench.finish()


def test_a_stream_advances_every_step_while_long_prompts_keep_arriving():
    bench = Bench(pages=400, chunk=64, mixed_chunk=16)
    bench.add([0, 1], max_tokens=40)
    for step in range(40):
        bench.step()
        assert len(bench.tokens[0]) == step + 1
        bench.add([step % 4, step // 4 % 4, step // 16] + [1] * 97, max_tokens=1)
    assert max(sum(plan.counts) for plan in bench.plans if plan.num_decodes) == 16
    bench.finish()


@pytest.mark.parametrize("chunk", [64, 3])
def test_a_request_that_crashes_the_device_is_failed_and_the_others_finish(chunk):
    bench, failed, crashes = Bench(chunk=chunk, mixed_chunk=chunk), [], 0
    for index in range(4):
        bench.add([index] * 5, max_tokens=30)
    scheduler = bench.scheduler
    while not failed:
        if (poison := scheduler.running.get(2)) and poison.num_planned_tokens >= 15:
            alone = len(scheduler.running) == 1
            failed, crashes = scheduler.crashed(), crashes + 1
            bench.device = FakeDevice(bench.capacity)
            bench.results.clear()
        else:
            bench.step()
    assert ([failure.id for failure in failed], crashes, alone) == ([2], 3, True)
    bench.finish(without=[2])


def test_after_two_crashes_suspects_run_alone_only_until_they_are_cleared():
    bench = Bench(pages=256)
    for index in range(6):
        bench.add([index] * 5, max_tokens=100)
    for _ in range(2):
        bench.step()
        assert bench.scheduler.crashed() == []
        bench.device = FakeDevice(bench.capacity)
        bench.results.clear()
    bench.finish()
    sizes = [len(plan.slots) for plan in bench.plans[4:]]
    assert sizes[:24] == [1] * 24 and sizes[40:100] == [6] * 60


def test_crashes_that_are_far_apart_make_no_suspects():
    bench = Bench()
    bench.add([1, 2], max_tokens=60)
    for _ in range(8):
        for _ in range(5):
            bench.step()
        assert bench.scheduler.crashed() == []
        bench.device = FakeDevice(bench.capacity)
        bench.results.clear()
    bench.finish()


def test_a_prompt_that_waits_for_pages_is_not_matched_again_at_every_step(monkeypatch):
    bench = Bench(pages=32)
    bench.add([1] * 60, max_tokens=30)
    bench.add([2] * 100)
    match = Mock(wraps=bench.scheduler.cache.tree.match)
    monkeypatch.setattr(bench.scheduler.cache.tree, "match", match)
    bench.finish()
    assert match.call_count == 3  # the first prompt; the second in vain, and again once there is room


def test_waiting_choices_hold_their_prompt_once():
    params = SamplingParams(n=128)
    sent = Choices.of([Request(id, [1000] * 30_000, params, 7 * id, frozenset()) for id in range(128)])
    scheduler = Scheduler(Capacity(4096, 16, 8, 65536, 64, 64))
    tracemalloc.start()
    for request in msgpack.decode(msgpack.encode(sent), type=Choices).requests():
        scheduler.add(request)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [one.request.noise_key for one in scheduler.waiting] == list(range(0, 7 * 128, 7))
    assert held < 50 * 30_000


def test_cached_prompts_join_over_several_steps_if_they_are_long(monkeypatch):
    monkeypatch.setattr("minisgl.scheduler.scheduler._MAX_ADMITTED_TOKENS", 100)
    bench = Bench()
    for _ in range(8):
        bench.add([1] * 41)
    bench.finish()
    assert [len(plan.joins) for plan in bench.plans[:3]] == [3, 3, 2]


def distinct(length, seed):
    return random.Random(seed).choices(range(4), k=length)


def steps_to_first_token(bench, request_id):
    steps = 0
    while not bench.tokens[request_id]:
        bench.step()
        steps += 1
    return steps


@pytest.mark.parametrize("cached", [0, 400])
def test_a_short_prompt_passes_two_long_ones_and_so_does_a_long_one_that_is_cached(cached):
    bench = Bench(pages=1024)
    bench.cached(distinct(400, 9))
    for client in (1, 2):
        bench.add(distinct(1500, client), client=client)
    bench.step()
    bench.add(distinct(cached, 9) + [1] * 10, client=3)
    assert steps_to_first_token(bench, 3) <= 3
    bench.finish()


def test_a_long_prompt_keeps_half_of_each_step_while_short_ones_keep_arriving():
    bench = Bench(pages=1024)
    bench.add(distinct(640, 0))
    for step in range(1, 22):
        for client in (2 * step, 2 * step + 1):
            bench.add(distinct(30, client), max_tokens=1, client=client)
        bench.step()
    assert bench.tokens[0] and bench.tokens[10]
    bench.finish()


def test_the_slot_that_a_large_client_yields_goes_to_the_short_prompt_beside_a_long_one():
    bench = Bench(pages=1024, slots=16)
    for index in range(15):
        bench.add(distinct(8, index), max_tokens=50)
    for _ in range(4):
        bench.step()
    bench.add(distinct(1000, 15), client=15)
    bench.step()
    bench.add(distinct(20, 16), client=16)
    assert steps_to_first_token(bench, 16) <= 3 and bench.scheduler.totals.preemptions == 1
    bench.finish()


def test_a_short_prompt_under_way_is_not_held_up_by_a_shorter_one_that_has_no_slot():
    bench = Bench(pages=1024, slots=2)
    bench.add(distinct(1000, 0))
    bench.add(distinct(150, 1), client=1)
    bench.step()
    bench.add([1, 2], client=2)
    assert steps_to_first_token(bench, 1) <= 5
    bench.finish()


def test_a_stream_that_a_crash_interrupted_does_not_wait_for_an_older_long_prompt():
    bench = Bench(pages=1024)
    bench.add(distinct(1000, 0))
    bench.add([1, 2], max_tokens=30, client=1)
    steps_to_first_token(bench, 1)
    assert bench.scheduler.crashed() == []
    bench.device = FakeDevice(bench.capacity)
    bench.results.clear()
    for _ in range(3):
        bench.step()
    assert len(bench.tokens[1]) == 3
    bench.finish()


def test_the_search_for_short_prompts_does_not_walk_a_long_queue(monkeypatch):
    bench, prompt = Bench(pages=1024), distinct(1000, 0)
    for client in range(2000):
        bench.add(prompt, client=client)
    match = Mock(wraps=bench.scheduler.cache.match)
    monkeypatch.setattr(bench.scheduler.cache, "match", match)
    bench.step()
    assert match.call_count == 1 + 256


def test_prompts_of_like_length_run_one_after_another():
    bench = Bench(pages=1024)
    for client in range(3):
        bench.add(distinct(320, client), max_tokens=1, client=client)
    assert [steps_to_first_token(bench, id) for id in range(3)] == [5, 5, 5]


@pytest.mark.parametrize(
    ("length", "max_tokens", "steps"), [(4, 50, 3), (64, 1, 10)], ids=["slots", "prefill"]
)
def test_a_request_of_many_prompts_does_not_hold_back_another_client(length, max_tokens, steps):
    bench = Bench(pages=1024, slots=16)
    for index in range(100):
        bench.add(distinct(length, index), max_tokens)
    bench.step()
    bench.add(distinct(length, 100), client=100)
    assert steps_to_first_token(bench, 100) <= steps
    bench.finish()


def test_eleven_window_layers_to_a_full_one_hold_several_times_the_tokens():
    bench = Bench(pages=32, chunk=8, mixed_chunk=8, windows=(8,) * 11 + (None,))
    assert bench.capacity.max_seq_len > 9 * 32 * 4
    for seed in range(3):
        bench.add(distinct(150, seed), max_tokens=80)
    bench.finish()
    assert max(plan.num_decodes for plan in bench.plans) == 3 and not bench.scheduler.totals.preemptions


def test_with_windows_the_longest_prompt_runs_in_an_engine_without_streams_too():
    bench = Bench(pages=16, chunk=64, mixed_chunk=8, windows=(8, 8, None))
    bench.scheduler = Engine(Config("any"), bench.device, streams=False).scheduler
    bench.add(distinct(bench.capacity.max_seq_len - 3, 0))
    bench.finish()


def test_with_windows_a_later_turn_and_a_shared_system_prompt_are_cached_in_a_full_pool():
    bench, system = Bench(pages=56, chunk=8, mixed_chunk=8, windows=(8, 8, 8, None)), distinct(200, 0)
    bench.add(prompt := system + distinct(200, 1), max_tokens=100)
    bench.finish()
    assert bench.cached(prompt + bench.tokens[0] + [1] * 9) == 496
    assert bench.cached(prompt[:-10] + [0] * 20) >= 388  # its template has rewritten the prompt's end
    # The first to part from it there finds the window gone, and leaves it cached for the next.
    assert bench.cached(system + [2] * 100) < 200
    assert bench.cached(system + [3] * 100) == 200


def test_the_step_that_the_manual_works_through():
    bench = Bench(pages=16, chunk=8, mixed_chunk=8)
    bench.add([10, 11, 12, 13, 14, 15])
    bench.scheduler.plan()
    bench.add([10, 11, 12, 13, 20, 21])
    bench.add(list(range(30, 42)))
    plan = bench.scheduler.plan()
    assert (plan.slots, plan.counts, plan.lengths) == ([0, 1, 2], [1, 2, 5], [7, 6, 5])
    assert (plan.prompt_tokens, plan.num_decodes, plan.num_sampled) == ([20, 21, 30, 31, 32, 33, 34], 1, 2)
    assert [(write.slot, write.pages) for write in plan.page_writes] == [(1, [0, 2]), (2, [3, 4])]


def test_only_the_base_model_passes_a_request_that_waits_for_an_adapters_place():
    scheduler = Scheduler(Capacity(64, 4, 8, 64, 64, 64, max_adapters=1))
    for id, adapter in enumerate(["a", "b", "a", ""]):
        scheduler.add(Request(id, [1, 2, id], SamplingParams(), 0, frozenset(), client=id, adapter=adapter))
    scheduler.plan()
    assert list(scheduler.running) == [0, 3]
    scheduler.abort(0)
    scheduler.plan()
    assert list(scheduler.running) == [3, 1]
