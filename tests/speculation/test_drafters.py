"""MTP and EAGLE-3. A wrong drafter would still give the right output, so its own logits are compared."""

import shlex
import shutil

import pytest
import torch

from benchmarks.features.verification import always_draft
from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import find_on_disk, read_spec
from minisgl.cli import parse_flags
from minisgl.core.plan import NEWEST
from minisgl.worker.memory.dry_run import plan_without_loading
from minisgl.worker.speculation.draft_rows import draft_rows_of
from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.quantising import quantise_checkpoint
from tests.reference import random_prompts
from tests.speculation.checkpoints import MTP_FAMILIES, write_with_eagle3, write_with_mtp
from tests.speculation.engines import tune
from tests.speculation.test_speculation import assert_equals_plain, generate
from tests.worker.test_tuned_path import replayed  # noqa: F401

# Two tokens are likely, to the drafter too, so that draft tokens are often accepted and often rejected.
PARAMS = SamplingParams(1.0, seed=0, max_tokens=14, logit_bias={66: 12, 70: 12})
CASES, QUICK = [*MTP_FAMILIES, "eagle3"], [("qwen3_5_moe", 112), ("eagle3", 112)]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A model's folder, the flags for its drafter, and the reference."""
    return make_case(request.param, tmp_path_factory.mktemp(request.param))


def make_case(name, root):
    if name == "eagle3":
        folder, draft, reference = write_with_eagle3(root)
        return folder, {"speculative_algorithm": "eagle3", "speculative_draft_model_path": draft}, reference
    folder, reference = write_with_mtp(root, name)
    return folder, {"speculative_algorithm": "mtp"}, reference


def assert_drafts_like(reference, folder, flags):
    """After a prefill in chunks, after rejections, and after cache hits whose last page ends otherwise."""
    sizes = {"num_pages": 64, "page_size": 4, "max_prefill_length": 24, "max_running_requests": 2}
    with LLM(folder, "float32", speculative_num_steps=3, **sizes | flags) as llm:
        always_draft(llm)
        tune(llm, overlaps_drafts=True)
        drafter, seen = llm._engine.executor.speculator.drafter, []
        logits_of = drafter._logits

        def recording(level, decodes, slots, lengths, tokens):
            logits = logits_of(level, decodes, slots, lengths, tokens)
            seen.append((level, int(lengths[0]), int(tokens[0]), logits[0].cpu().clone()))
            return logits

        drafter._logits = recording
        (first,), cached = random_prompts([50]), []
        for prompt in first, [*first[:16], 7, *first[17:]], [*first[:16], 7, *first[17:], 9, 9]:
            (output,) = llm.generate(prompt, PARAMS)
            cached.append(output["cached_tokens"])
            drafts = []
            for level, length, token, logits in seen:
                drafts = [*drafts, token] if level else []
                expected = reference((prompt + output["token_ids"])[: length - level], drafts)
                torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
            assert {level for level, *_ in seen} == {0, 1, 2}
            seen.clear()
        totals = llm._engine.scheduler.totals
    assert cached[2] >= 16 and 0 < totals.accepted_tokens < totals.proposed_tokens


def test_the_drafters_logits_equal_the_references(case):
    folder, flags, reference = case
    assert_drafts_like(reference, folder, flags)


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        pytest.param(name, pool, marks=() if (name, pool) in QUICK else pytest.mark.slow)
        for name in CASES
        for pool in (112, 1024)
    ],
)
def test_output_equals_plain_decoding(tmp_path, name, pool):
    folder, flags, _ = make_case(name, tmp_path)
    with LLM(folder, "float32", num_pages=1024, max_running_requests=8) as llm:
        plain = generate(llm)
    assert_equals_plain(plain, folder, pool, 1, **flags)


@pytest.mark.slow
def test_two_ranks(case):
    folder, flags, _ = case
    with LLM(folder, "float32", num_pages=1024) as llm:
        plain = generate(llm)
    shared_card = {"gpu_ids": "0,0"} if torch.cuda.is_available() else {}
    assert_equals_plain(plain, folder, 1024, 2, **flags, **shared_card)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["eagle3", "qwen3_5_moe"])
def test_tritons_kernels_on_steps_padded_as_for_graphs(tmp_path, replayed, name):  # noqa: F811
    folder, flags, reference = make_case(name, tmp_path)
    assert_drafts_like(reference, folder, flags)
    assert any(plan.follows_drafts and draft_rows_of(plan) for _, plan in replayed)


@pytest.mark.parametrize("name", ["eagle3", "deepseek_v3"])
def test_a_crowd_leaves_the_drafter_its_kv(tmp_path, name):
    """A large batch runs only as much of the drafter as writes the KV, which later steps must find."""
    (folder, flags, _), states = make_case(name, tmp_path), []
    sizes = {"num_pages": 4096, "max_running_requests": 100, "max_prefill_length": 512, "graph": 100}
    with LLM(folder, "float32", **flags, **sizes) as llm:
        llm._engine.speculation.choose_counts = lambda *_: {}
        for others in (99, 0):
            llm._engine.scheduler.reset()
            params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in [12] + [8] * others]
            llm.generate(random_prompts([3] * len(params)), params)
            states.append(llm._engine.executor.speculator.drafter.states[0].clone())
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    assert states[0].any()


@pytest.mark.parametrize(
    ("family", "skip"), [("deepseek_v3", ["eh_proj"]), ("qwen3_5_moe", ["mtp.fc", "gate."])]
)
def test_an_mtp_layer_in_fp8_drafts_as_its_floats_do(tmp_path, family, skip):
    twin, _ = write_with_mtp(tmp_path, family)
    results = []
    for folder in (quantise_checkpoint(twin, block=16, skip=skip), twin):
        with LLM(folder, "float32", device="cpu", num_pages=256, speculative_algorithm="mtp") as llm:
            always_draft(llm)
            llm.generate(random_prompts([20]), PARAMS)
            drafter = llm._engine.executor.speculator.drafter
            results.append(drafter.states[0].clone())
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    assert results[0].any()


def test_two_steps_with_draft_tokens_are_in_flight(tmp_path):
    folder, flags, _ = make_case("eagle3", tmp_path)
    with LLM(folder, "float32", num_pages=256, speculative_num_steps=2, **flags) as llm:
        tune(llm, overlaps_drafts=True, draft_cost=0)
        worker, plans = llm._engine.executor, []
        submit = worker.submit
        worker.submit = lambda plan: plans.append((plan, len(worker.in_flight))) or submit(plan)
        llm.generate([1], SamplingParams(max_tokens=30, logit_bias={66: 100}))
    steady = [(plan.draft_tokens, plan.follows_drafts, in_flight) for plan, in_flight in plans[2:-1]]
    assert len(steady) > 5 and all(one == ([NEWEST, 0, 0], True, 1) for one in steady)


def test_the_plan_counts_the_drafter(case):
    def parts(**flags):
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        config = parse_flags([str(case[0]), "--dry-run", "--num-pages", "1024", *words])
        return plan_without_loading(config, read_spec(config), find_on_disk(config)).parts

    alone, both = parts(), parts(**case[1])
    assert 0 < both["draft"] < both["weights"] == alone["weights"]
    assert both["KV"] > alone["KV"] and both["activations"] > alone["activations"]


@pytest.mark.parametrize(
    ("family", "line"),
    [
        (
            "glm_moe_dsa",
            "--speculative-algorithm EAGLE --speculative-num-steps 3"
            " --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        ),
        ("glm_moe_dsa", "--speculative-config.method mtp --speculative-config.num_speculative_tokens 3"),
        (
            "qwen3_5_moe",
            "--speculative-algo NEXTN --speculative-num-steps 3"
            " --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        ),
        ("qwen3_5_moe", """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":3}'"""),
    ],
)
def test_published_flags_start_as_typed(tmp_path, family, line):
    config = parse_flags([str(write_with_mtp(tmp_path, family)[0]), "--num-pages", "256", *shlex.split(line)])
    with LLM(**vars(config)) as llm:
        assert llm._engine.scheduler.capacity.max_request_draft_tokens == 3
        always_draft(llm)
        llm.generate([1], PARAMS)
        assert llm._engine.scheduler.totals.proposed_tokens


def test_mtp_without_its_tensors_is_refused(tiny_llama, tmp_path):
    with pytest.raises(StartupError, match="no layer for multi-token prediction"):
        LLM(tiny_llama, speculative_algorithm="mtp")
    with pytest.raises(StartupError, match=r"^--speculative-algorithm mtp: .* lacks the tensor mtp\."):
        LLM(write_checkpoint(tmp_path, "qwen3_5"), speculative_algorithm="mtp")


def test_a_drafter_for_another_model_is_refused(tiny_llama, tmp_path):
    folder, draft, _ = write_with_eagle3(tmp_path)

    def refused(message, model=folder, algorithm="eagle3", path=draft):
        with pytest.raises(StartupError, match=message):
            LLM(model, speculative_algorithm=algorithm, speculative_draft_model_path=path)

    refused(
        "for a hidden size of 64, and the model's is 32",
        write_checkpoint(tmp_path / "narrow", hidden_size=32),
    )
    refused("vocabulary of 301 tokens", write_checkpoint(tmp_path / "other", vocab_size=300))
    refused(r"reads the layers \[2, 1, -1\], and this model has 2", tiny_llama)
    refused("needs --speculative-algorithm eagle3", algorithm="draft")
    refused("needs --speculative-algorithm draft", path=folder)
    damaged = shutil.copytree(draft, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors | {"d2t": tensors["d2t"] + 300})
    refused("d2t leads beyond", path=damaged)
    edit_json(damaged / "config.json", speculators_model_type="dflash")
    refused("dflash", path=damaged)
    with pytest.raises(StartupError, match="is a drafter"):
        LLM(draft)
