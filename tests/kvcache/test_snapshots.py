"""Where a hybrid model's state is kept for later requests, and which snapshots a full pool gives up."""

import random

import pytest

from tests.scheduler.test_scheduler import Bench


def words(count, seed):
    return random.Random(seed).choices(range(4, 99), k=count)


def hybrid(states=64, slots=8):
    return Bench(pages=1024, page_size=16, slots=slots, chunk=512, mixed_chunk=512, states=states)


def computed(bench):
    return sum(len(plan.prompt_tokens) for plan in bench.plans)


def test_the_next_turn_resumes_before_the_tokens_that_its_template_rewrites():
    bench, prompt = hybrid(), words(322, 0)
    bench.cached(prompt)
    assert bench.cached(prompt[:-5] + words(50, 1)) == 288


def test_the_next_turn_resumes_near_the_end_of_a_reply_that_it_keeps():
    bench, prompt = hybrid(), words(100, 0)
    bench.add(prompt, max_tokens=200)
    bench.finish()
    assert bench.cached(prompt + bench.tokens[0] + words(20, 1)) == 288


def test_a_snapshot_is_taken_where_prompts_were_seen_to_part():
    bench, system = hybrid(), words(330, 0)
    assert [bench.cached(system + words(100, seed)) for seed in (1, 2, 3)] == [0, 0, 320]


def test_requests_that_arrive_together_wait_for_that_snapshot():
    bench, system = hybrid(), words(160, 0)
    for seed in range(1, 9):
        bench.add(system + words(60, seed))
    bench.finish()
    assert computed(bench) == 2 * 160 + 8 * 60


def test_choices_compute_their_prompt_once_and_no_step_is_added_for_a_snapshot():
    bench, prompt = hybrid(), words(700, 0)
    for _ in range(5):
        bench.add(prompt)
    bench.finish()
    assert [len(plan.prompt_tokens) for plan in bench.plans[:3]] == [512, 188, 4 * 12]
    assert computed(bench) == 700 + 4 * 12


def test_a_preempted_sequence_resumes_from_its_reply():
    bench = Bench(pages=36, page_size=16, slots=2, chunk=512, mixed_chunk=512, states=16)
    bench.add(words(10, 0), max_tokens=290)
    bench.add(words(10, 1), max_tokens=400)
    bench.finish()
    assert bench.scheduler.totals.preemptions == 1 and computed(bench) < 20 + 64


def test_long_replies_of_a_full_batch_leave_a_system_prompts_snapshot():
    bench, system = hybrid(states=10), words(330, 0)
    for seed in (1, 2, 3):
        bench.cached(system + words(10, seed))
    for seed in range(8):
        bench.add(words(10, 10 + seed), max_tokens=300)
    bench.finish()
    assert bench.cached(system + words(10, 4)) >= 304


def test_a_long_conversation_replaces_its_own_snapshots_and_not_those_of_others():
    bench, other, history = hybrid(states=6, slots=1), words(200, 0), words(100, 1)
    bench.cached(other)
    for turn in range(12):
        reused, before = bench.cached(history := history + words(64, 2 + turn)), len(history) - 64
        assert not turn or reused >= before - 48
    assert bench.cached(other[:-5] + words(50, 99)) >= 160


def test_a_flush_and_another_salt_leave_no_snapshot_to_resume_from():
    bench, prompt = hybrid(), words(100, 0)
    assert [bench.cached(prompt, salt=salt) for salt in "aab"] == [0, 96, 0]
    bench.scheduler.flush_cache()
    assert len(bench.scheduler.cache.blocks.free) == 64 and not bench.scheduler.cache.tree.edges
    assert bench.cached(prompt, salt="a") == 0


@pytest.mark.parametrize("page_size", [1, 256])
@pytest.mark.parametrize(("states", "slots"), [(2, 1), (5, 4)])
def test_every_request_finishes_with_one_block_to_spare(page_size, states, slots):
    bench = Bench(4096 // page_size, page_size, slots, chunk=300, mixed_chunk=300, states=states)
    for seed in range(10):
        bench.add(words(600, 0) + words(40 * seed, seed // 2), max_tokens=70)
    bench.finish()
    assert bench.scheduler.cache.blocks.num_available == states


def test_a_crowded_pool_still_learns_a_document_that_follows_the_system_prompt():
    bench, system, document = hybrid(states=12), words(160, 0), words(320, 1)
    for seed in (2, 3):
        bench.cached(system + words(60, seed))
    for seed in range(5):
        bench.add(words(10, 10 + seed), max_tokens=300)
    for seed in range(5):
        bench.add(system + document + words(60, 20 + seed), max_tokens=1)
        while len(bench.requests) - 1 not in bench.last:
            bench.step()
    assert [bench.last[id].num_cached_tokens for id in range(7, 12)] == [160, 160, 160, 480, 480]
    bench.finish()
