"""Gemma 3 and 4 equal transformers, in each spelling of their files."""

import functools
import logging

import pytest
import torch

from minisgl import LLM, SamplingParams
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.worker.memory.dry_run import plan_without_loading
from tests.check.test_check import check  # noqa: F401
from tests.checkpoints import BOS, EOS, byte_tokenizer, edit_json, edit_tensors, stacked_experts
from tests.float_packers import modelopt
from tests.models.gemma_files import SETTINGS, F, S, publish, separate_experts, write_gemma
from tests.quantising import quantise_checkpoint
from tests.ranks import on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_logits,
    reference_model,
    run_and_record,
)
from tests.worker.test_tuned_path import replayed  # noqa: F401

SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 1024, "max_running_requests": 4}
PROMPTS, COUNTS = random_prompts([1, 45, 7, 38], shared=32), [12, 3, 4, 2]  # all end past the window
GREEDY = SamplingParams(max_tokens=24, ignore_eos=True)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def twin_of(tmp_path_factory):
    return functools.cache(lambda kind: write_gemma(tmp_path_factory.mktemp(kind), kind))


def record(folder, group=None, **flags):
    return run_and_record(Config(str(folder), **SMALL | flags), PROMPTS, COUNTS, group)


def error_of(folder, twin=None, **flags):
    return errors_against_float32(twin or folder, PROMPTS, *record(folder, **flags))[0]


@pytest.mark.parametrize("kind", ["gemma3", pytest.param("dense", marks=slow), "moe", "e2b"])
def test_files_as_published(twin_of, tmp_path, caplog, kind):
    folder = publish(twin_of(kind), tmp_path / "published", kind)
    with caplog.at_level(logging.WARNING, "minisgl"):
        assert error_of(folder, twin_of(kind), max_prefill_length=13) < 1e-5
    assert "Leaving out" not in caplog.text


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_files_as_transformers_saves_them(twin_of, kind):
    assert error_of(twin_of(kind)) < 1e-5


@slow
def test_the_layers_of_26b_in_padded_cache_groups(tmp_path):
    """As published: 25 sliding layers, and 5 full ones with half as much KV."""
    layers = {"num_hidden_layers": 30, "layer_types": ([S] * 5 + [F]) * 5, "num_key_value_heads": 4}
    folder = write_gemma(tmp_path, "dense", **layers)
    config = Config(str(folder), **SMALL, dry_run=True)
    assert plan_without_loading(config, open_checkpoint(config).spec).kv_padding > 0
    outputs, logits = record(folder, max_prefill_length=13, page_size=4)
    assert torch.cat(logits).std() > 0.5
    assert errors_against_float32(folder, PROMPTS, outputs, logits)[0] < 1e-5


def assert_greedy(llm, twin, prompts, count):
    outputs = llm.generate(prompts, SamplingParams(max_tokens=count, ignore_eos=True))
    model = reference_model(twin)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output["token_ids"] == reference_logits(model, prompt, output["token_ids"]).argmax(1).tolist()
    return outputs


@slow
@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("flags", [{}, {"speculative_algorithm": "ngram"}, {"deterministic": True}], ids=str)
def test_greedy_output_with_cache_hits(twin_of, kind, flags):
    prompts = random_prompts([5, 50, 30, 47], shared=40)
    with LLM(twin_of(kind), **SMALL | flags, page_size=4, max_prefill_length=16) as llm:
        assert_greedy(llm, twin_of(kind), prompts, 24)
        assert assert_greedy(llm, twin_of(kind), prompts[3:], 24)[0]["cached_tokens"] >= 40


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_greedy_output_with_preemption(twin_of, kind):
    with LLM(twin_of(kind), **SMALL | {"num_pages": 16}, page_size=4, max_seq_len_override=64) as llm:
        assert_greedy(llm, twin_of(kind), random_prompts([5, 9, 7, 3]), 50)
        assert llm._engine.scheduler.totals.preemptions


def test_prompt_logprobs_are_capped(twin_of):
    prompt = PROMPTS[1]
    with LLM(twin_of("moe"), **SMALL) as llm:
        (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
    logits = reference_logits(reference_model(twin_of("moe")), prompt[:1], prompt[1:])
    expected = logits.log_softmax(1)[range(len(logits)), prompt[1:]]
    found = [entry["logprob"] for entry in output["prompt_logprobs"][1:]]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(tmp_path, kind):
    """All experts are chosen: in so few tokens, one choice that rounding changes would decide the test."""
    folder = write_gemma(tmp_path, kind, **{"top_k_experts": 6} if kind == "moe" else {})
    recorded = record(folder, dtype="bfloat16")
    ours, theirs = errors_against_float32(folder, PROMPTS, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs < 0.1


@slow
@pytest.mark.parametrize("kind", ["moe", "e2b"])
def test_deterministic_logits_do_not_depend_on_the_chunks(twin_of, kind):
    first, second = (record(twin_of(kind), deterministic=True, max_prefill_length=n) for n in (5, 512))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("kind", ["gemma3", "e2b"])
def test_an_fp8_cache_stays_near(twin_of, kind):
    assert 1e-4 < error_of(twin_of(kind), kv_cache_dtype="fp8") < 0.2


@slow
@pytest.mark.parametrize("kind", ["moe", "e2b"])
@pytest.mark.parametrize(
    "quantise", [quantise_checkpoint, functools.partial(modelopt, algorithm="NVFP4")], ids=["fp8", "nvfp4"]
)
def test_quantised_weights_equal_their_twin(tmp_path, kind, quantise):
    sizes = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 128}
    edit_tensors(twin := write_gemma(tmp_path / "twin", kind, **sizes), separate_experts)
    folder = quantise(twin)
    edit_tensors(twin, stacked_experts)
    assert error_of(folder, twin) < 1e-5


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_dummy_weights_give_logits_of_an_ordinary_size(twin_of, kind):
    assert 0.5 < torch.cat(record(twin_of(kind), dummy_weight=True)[1]).std() < 2.5


@slow
@pytest.mark.parametrize("kind", ["gemma3", "moe", "e2b"])
def test_minisgl_check_passes(twin_of, tmp_path, check, kind):  # noqa: F811
    """For a wrapped Gemma 3, transformers would need a vision tower."""
    folder = twin_of(kind) if kind == "gemma3" else publish(twin_of(kind), tmp_path / "published", kind)
    assert check(folder, "--max-seq-len-override 48")[0] == 0


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_gemma.py runs the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything
@pytest.mark.parametrize("kind", ["gemma3", "moe", "e2b"])
def test_the_triton_path_on_padded_steps(twin_of, replayed, kind):  # noqa: F811
    prompts, flags = random_prompts([3, 14]), SMALL | {"max_prefill_length": 12}
    recorded = run_and_record(Config(str(twin_of(kind)), **flags), prompts, [4, 2])
    assert errors_against_float32(twin_of(kind), prompts, *recorded)[0] < 1e-5
    assert any(size.tokens == 1 and plan.slots for size, plan in replayed)  # which fuses the norms


def record_each(config, folders, group):
    return [record(one, group, tensor_parallel_size=group.size, max_prefill_length=20) for one in folders]


@slow
def test_both_ranks_equal_transformers(twin_of, tmp_path):
    """In Gemma 4's full layers, both hold a copy of the one KV head."""
    folders = [publish(twin_of(kind), tmp_path / kind, kind) for kind in SETTINGS]
    first, second = on_ranks(Config(str(folders[0]), tensor_parallel_size=2, **SMALL), record_each, folders)
    for kind, recorded in zip(SETTINGS, first, strict=True):
        assert errors_against_float32(twin_of(kind), PROMPTS, *recorded)[0] < 1e-5
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_every_prompt_has_one_bos_and_any_end_token_stops(twin_of, tmp_path):
    """As in Gemma 4's files, the template writes a BOS and the tokenizer adds none."""
    assert byte_tokenizer().encode("hi") == list(b"hi")
    folder, chat = publish(twin_of("moe"), tmp_path / "model", "moe"), [{"role": "user", "content": "hi"}]
    with LLM(folder, **SMALL) as llm:
        outputs = [*llm.generate(["hi", "<s>hi", [BOS, *b"hi"]], GREEDY), *llm.chat([chat], GREEDY)]
    assert [one["prompt_tokens"] for one in outputs] == [3, 3, 3, 1 + len("[user]hi\n[assistant]")]
    assert outputs[0]["token_ids"] == outputs[1]["token_ids"] == outputs[2]["token_ids"]
    edit_json(folder / "config.json", eos_token_id=[EOS, outputs[0]["token_ids"][0]])
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, outputs[3]["token_ids"][0]])
    with LLM(folder, **SMALL) as llm:
        params = SamplingParams(max_tokens=2)
        outputs = [*llm.generate(["hi"], params), *llm.chat([chat], params)]
    assert [one["finish_reason"] for one in outputs] == ["stop", "stop"]
