"""Masks reach the right rows at the right time, with overlap on, and a grammar fails alone."""

import re

import pytest
import torch
from llguidance import LLMatcher

from minisgl import LLM, SamplingParams
from minisgl.core.messages import Abort, Accepted, Failed, Grammar, Rejected, Request, TokenOutput
from minisgl_kernels import selection
from minisgl_kernels.selection import triton_twin
from tests.checkpoints import EOS, write_checkpoint

PATTERN = r"(ab|c[0-9]{3}){8}é!"


@pytest.fixture
def engine(tiny_llama):
    with LLM(tiny_llama, "float32", num_pages=96, max_prefill_length=16) as llm:
        yield llm._engine


def request(id, pattern=None):
    grammar = pattern and Grammar(LLMatcher.grammar_from_regex(pattern), "regex")
    return Request(
        id,
        [id] * 20,
        SamplingParams(1.0, max_tokens=40),
        id,
        frozenset([EOS] if pattern else []),
        grammar=grammar,
    )


def run(engine, requests, after_step=lambda step: []):
    events, step = engine.accept(requests), 0
    while not engine.is_idle:
        events += engine.step() + after_step(step := step + 1)
    assert not engine.grammars.matchers
    assert engine.scheduler.cache.pool.num_available == engine.scheduler.capacity.num_pages
    return events


def tokens_of(events, id):
    return [
        t for event in events if isinstance(event, TokenOutput) and event.id == id for t in event.token_ids
    ]


def test_output_follows_the_grammar_through_preemption_and_a_crash_and_equals_that_alone(engine):
    requests = [request(id, PATTERN if id % 3 else None) for id in range(6)]

    def crash_once(step):
        if step != 30:
            return []
        engine.executor.drain()
        return engine.crashed()

    run(engine, [request(9, PATTERN)])  # or the others could end while the grammar compiles
    events = run(engine, requests, crash_once)
    assert engine.scheduler.totals.preemptions
    for one in requests:
        *spoken, last = tokens = tokens_of(events, one.id)
        assert tokens == tokens_of(run(engine, [one]), one.id)
        assert not one.grammar or (last == EOS and re.fullmatch(PATTERN, bytes(spoken).decode()))


@pytest.mark.parametrize("vocab_size", [319, 320, 321])
def test_the_triton_kernel_reads_every_rows_mask_whatever_the_vocabularys_size(
    tmp_path, monkeypatch, vocab_size
):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr(selection, "apply_masks", triton_twin(selection.apply_masks))
    with LLM(write_checkpoint(tmp_path, vocab_size=vocab_size), "float32", num_pages=256) as llm:
        outputs = llm.generate([[1], [2], [3]], SamplingParams(1.0, regex=r"\[a[0-9]!"))
    assert all(re.fullmatch(r"\[a[0-9]!", output["text"]) for output in outputs)


def test_a_forward_pass_starts_before_the_token_that_its_mask_needs_is_back(engine, monkeypatch):
    calls = []
    for name in ("submit", "submit_masks", "collect"):
        method = getattr(engine.executor, name)
        monkeypatch.setattr(engine.executor, name, lambda *a, n=name, m=method: calls.append(n) or m(*a))
    run(engine, [request(1, PATTERN)])
    assert calls[7:13] == ["submit", "collect", "submit_masks"] * 2
    calls.clear()
    run(engine, [request(1)])
    assert "submit_masks" not in calls


def test_a_bad_grammar_is_rejected_before_admission_and_an_aborted_one_never_runs(engine):
    events = run(engine, [request(1, "(["), request(2, PATTERN), Abort(2), request(3, PATTERN)])
    (rejected,) = (event for event in events if event.id < 3)
    assert isinstance(rejected, Rejected) and rejected.param == "regex" and "unclosed" in rejected.message
    assert any(isinstance(event, Accepted) for event in events) and tokens_of(events, 3)[-1] == EOS


def test_a_grammar_that_fails_in_mid_request_fails_that_request_alone(engine):
    def derail(step):
        if len(engine.scheduler.running) == 2 and step > 8 and 1 in engine.grammars.matchers:
            engine.grammars.matchers[1][0].consume_token(ord("~"))
        return []

    events = run(engine, [request(1, PATTERN), request(2, PATTERN)], derail)
    last = [event for event in events if event.id == 1][-1]
    assert isinstance(last, Failed) and last.param == "regex"
    assert tokens_of(events, 2) == tokens_of(run(engine, [request(2, PATTERN)]), 2)
