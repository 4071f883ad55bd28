"""Speculation changes how many steps an output takes, and nothing else."""

import shutil

import pytest
import torch

from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import find_on_disk, read_spec
from minisgl.cli import parse_flags
from minisgl.core.messages import Request
from minisgl.scheduler.sequence import Lease, Sequence
from minisgl.speculation import ngram
from minisgl.worker.memory.dry_run import plan_without_loading
from tests.checkpoints import write_checkpoint
from tests.reference import random_prompts
from tests.speculation.engines import tune

PROMPTS = random_prompts([30, 40, 7, 33, 20, 12, 5], vocab=4, shared=16)
# With so few likely tokens, text repeats itself, and n-grams are often right and often wrong.
FEW = {"logit_bias": {65: 14, 66: 12, 67: 12}, "max_tokens": 45}
PARAMS = [
    SamplingParams(**FEW),
    SamplingParams(1.0, seed=1, logprobs=2, **FEW),
    SamplingParams(0.7, seed=2, top_p=0.9, frequency_penalty=0.1, repetition_penalty=1.3, **FEW),
    SamplingParams(1.0, seed=3, stop="AAAAB", **FEW),
    SamplingParams(1.0, seed=4, stop_token_ids=[65], min_tokens=21, **FEW),
    SamplingParams(1.0, seed=5, regex="(AB|AAC){9}", **FEW),
    SamplingParams(1.0, seed=6, max_tokens=30, presence_penalty=1.5),
]


@pytest.fixture(scope="module")
def draft(tiny_llama, tmp_path_factory):
    """The model's first layer alone, which agrees with it some of the time."""
    folder = write_checkpoint(tmp_path_factory.mktemp("draft"), num_hidden_layers=1)
    shutil.copy(tiny_llama / "model.safetensors", folder)
    return folder


def flags_for(algorithm, draft):
    return {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": draft if algorithm == "draft" else None,
    }


def generate(llm):
    """All at once, and then in pairs, which speculate more and find the others' pages in the cache."""
    outputs = llm.generate(PROMPTS, PARAMS)
    for first in range(0, len(PROMPTS), 2):
        outputs += llm.generate(PROMPTS[first : first + 2], PARAMS[first : first + 2])
    return outputs


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with LLM(tiny_llama, "float32", num_pages=1024) as llm:
        return generate(llm)


@pytest.mark.parametrize(("pool", "overlaps"), [(1024, False), (1024, True), (112, True)])
@pytest.mark.parametrize("algorithm", ["ngram", "draft"])
def test_output_equals_plain_decoding(tiny_llama, draft, plain, algorithm, pool, overlaps):
    assert_equals_plain(plain, tiny_llama, pool, 1, overlaps, **flags_for(algorithm, draft))


@pytest.mark.slow
def test_a_draft_beside_two_ranks_equals_plain_decoding(tiny_llama, draft, plain):
    shared_card = {"gpu_ids": "0,0"} if torch.cuda.is_available() else {}
    assert_equals_plain(plain, tiny_llama, 1024, 2, **flags_for("draft", draft), **shared_card)


def assert_equals_plain(plain, folder, pool, ranks, overlaps=True, **flags):
    with LLM(
        folder, "float32", num_pages=pool, tp=ranks, max_prefill_length=24, max_running_requests=8, **flags
    ) as llm:
        tune(llm, draft_cost=0.05, overlaps_drafts=overlaps)  # as if the draft were much the smaller
        outputs, totals = generate(llm), llm._engine.scheduler.totals
    for output, expected in zip(outputs, plain, strict=True):
        for key in ("text", "token_ids", "finish_reason"):
            assert output[key] == expected[key]
        for entry, other in zip(output.get("logprobs", []), expected.get("logprobs", []), strict=True):
            assert entry["logprob"] == pytest.approx(other["logprob"], abs=1e-4)
            assert entry["top_logprobs"] == pytest.approx(other["top_logprobs"], abs=1e-4)
    assert 30 < totals.accepted_tokens < totals.proposed_tokens
    assert bool(totals.preemptions) == (pool < 1024)


def test_draft_tokens_follow_acceptance_and_load(tiny_llama, monkeypatch):
    with LLM(tiny_llama, "float32", device="cpu", num_pages=2048, speculative_algorithm="ngram") as llm:
        totals, repeating = llm._engine.scheduler.totals, SamplingParams(logit_bias={65: 100}, max_tokens=200)
        llm.generate([[1]], repeating)
        assert totals.accepted_tokens == totals.proposed_tokens and totals.steps < 40

        totals.proposed_tokens = 0
        llm.generate([[1]] * 40, SamplingParams(logit_bias={65: 100}, max_tokens=20))
        assert totals.proposed_tokens == 0

        monkeypatch.setattr(
            ngram.NgramProposer,
            "propose",
            lambda self, counts: {lease: [0] * n for lease, n in counts.items()},
        )
        llm.generate([[1]], repeating)
        assert 0 < totals.proposed_tokens < 60


@pytest.mark.parametrize(
    ("text", "proposed"),
    [
        ("abcXYZ-bcPQR-abc", "XYZ"),  # three tokens, over a later match of two
        ("abXYZ-abPQR+ab", "PQR"),
        ("aXYZ-a", "XYZ"),
        ("aXYZ-b", None),
        ("abab", "aba"),
        ("a", None),
    ],
)
def test_ngram_proposes_from_the_longest_and_then_the_latest_match(text, proposed):
    request = Request(0, list(text.encode()), SamplingParams(), 0, frozenset())
    proposer, lease = ngram.NgramProposer(), Lease(Sequence(request, 100), 0, [], 0, 0)
    found = bytes(proposer.propose({lease: 3})[lease]).decode() if proposer.can_propose(lease) else None
    assert found == proposed
    del lease
    assert not proposer.indices


def test_the_model_as_its_own_draft_is_always_right_after_chunks_and_a_cache_hit(tiny_llama):
    with LLM(
        tiny_llama, "float32", num_pages=256, max_prefill_length=5, **flags_for("draft", tiny_llama)
    ) as llm:
        tune(llm, draft_cost=0)
        for _ in range(2):
            (output,) = llm.generate(random_prompts([60]), SamplingParams(max_tokens=60, ignore_eos=True))
        assert output["cached_tokens"] >= 48
        totals = llm._engine.scheduler.totals
    assert totals.accepted_tokens == totals.proposed_tokens > 15


def test_the_plan_counts_the_draft(tiny_llama, draft):
    def plan(*flags):
        config = parse_flags([str(tiny_llama), "--dry-run", "--num-pages", "1024", *map(str, flags)])
        return plan_without_loading(config, read_spec(config), find_on_disk(config)).parts

    alone, both = plan(), plan("--speculative-algorithm", "draft", "--speculative-draft-model-path", draft)
    assert 0 < both["draft"] < both["weights"] == alone["weights"]
    assert 2 * both["KV"] == 3 * alone["KV"]


def test_a_draft_with_another_vocabulary_is_refused(tiny_llama, tmp_path):
    with pytest.raises(StartupError, match="vocabulary of 300 tokens"):
        LLM(tiny_llama, **flags_for("draft", write_checkpoint(tmp_path / "size", vocab_size=300)))
    file = write_checkpoint(tmp_path / "tokens") / "tokenizer.json"
    file.write_text(file.read_text().replace('"A": 65', '"A": 66').replace('"B": 66', '"B": 65'))
    with pytest.raises(StartupError, match="another vocabulary"):
        LLM(tiny_llama, **flags_for("draft", file.parent))
    with pytest.raises(StartupError, match="go together"):
        LLM(tiny_llama, speculative_algorithm="draft")


@pytest.mark.parametrize("most", [0, 1, 100])
def test_the_flags_number_is_the_most(tiny_llama, most):
    with LLM(tiny_llama, num_pages=256, speculative_algorithm="ngram", speculative_num_steps=most) as llm:
        tune(llm, row_cost=0)
        llm.generate([66] * 9, SamplingParams(max_tokens=33, logit_bias={66: 100}))
        assert llm._engine.scheduler.totals.steps == 1 + 32 / (min(most, 7) + 1)
