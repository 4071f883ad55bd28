"""Qwen3.5 and Qwen3-Next equal transformers, in each spelling of their files."""

import json
import logging
import shutil

import pytest
import torch

from minisgl import LLM, SamplingParams
from minisgl.config import Config
from tests.checkpoints import edit_json, edit_tensors, stacked_experts, write_checkpoint
from tests.quantising import quantise_checkpoint
from tests.ranks import on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_logits,
    reference_model,
    run_and_record,
)

SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 1024, "max_running_requests": 4}
# The delta rule takes 64 tokens at a time. The convolution is wider than the shortest prompts.
PROMPTS = random_prompts([1, 150, 3, 70], shared=64)
COUNTS = [6, 4, 3, 5]
FP8_SIZES = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 128}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    return lambda family: (
        root / family if (root / family).exists() else write_checkpoint(root / family, family)
    )


def record(folder, group=None, **flags):
    return run_and_record(Config(str(folder), **SMALL | flags), PROMPTS, COUNTS, group)


def error_of(folder, twin=None, **flags):
    return errors_against_float32(twin or folder, PROMPTS, *record(folder, **flags))[0]


@pytest.mark.parametrize(
    ("family", "chunk"),
    [
        pytest.param("qwen3_5", 512, marks=slow),
        pytest.param("qwen3_5_moe", 100, marks=slow),
        ("qwen3_next", 33),
        pytest.param("qwen3_5_text", 2, marks=slow),
        pytest.param("qwen3_5_moe_text", 64, marks=slow),
    ],
)
def test_logits_across_chunks(folder_of, family, chunk):
    assert error_of(folder_of(family), max_prefill_length=chunk) < 1e-5


@pytest.mark.parametrize(
    ("family", "page_size"),
    [("qwen3_5", 16), pytest.param("qwen3_5_moe", 1, marks=slow), pytest.param("qwen3_next", 4, marks=slow)],
)
def test_greedy_output_with_cache_hits_and_preemption(folder_of, family, page_size):
    prompts, greedy = (
        random_prompts([5, 200, 70, 195], shared=130),
        SamplingParams(max_tokens=40, ignore_eos=True),
    )
    model, flags = (
        reference_model(folder_of(family)),
        SMALL | {"page_size": page_size, "max_prefill_length": 90},
    )

    def generate(llm, prompts):
        outputs = llm.generate(prompts, greedy)
        for prompt, output in zip(prompts, outputs, strict=True):
            assert (
                output["token_ids"] == reference_logits(model, prompt, output["token_ids"]).argmax(1).tolist()
            )
        return outputs

    with LLM(folder_of(family), **flags) as llm:
        reply = generate(llm, prompts)[1]["token_ids"]
        next_turn, other_user = generate(llm, [prompts[1] + reply + [7] * 9, prompts[1][:130] + [9] * 9])
    assert next_turn["cached_tokens"] >= 200 and other_user["cached_tokens"] >= 128
    with LLM(folder_of(family), **flags | {"num_pages": 256 // page_size}) as llm:
        generate(llm, prompts)
        assert llm._engine.scheduler.totals.preemptions


@slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_bfloat16_is_as_close_to_float32_as_transformers_own(folder_of, family):
    recorded = record(folder_of(family), dtype="bfloat16")
    ours, theirs = errors_against_float32(folder_of(family), PROMPTS, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs


def test_files_as_published(folder_of, tmp_path, caplog):
    """Experts are stacked, a module predicts further tokens, and the config has keys of Qwen's own."""
    folder = shutil.copytree(twin := folder_of("qwen3_5_moe"), tmp_path / "published")
    edit_tensors(folder, lambda tensors: stacked_experts(tensors) | {"mtp.fc.weight": torch.ones(64, 128)})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    for key in ("tie_word_embeddings", "partial_rotary_factor", "intermediate_size"):
        text.pop(key, None)
    text["rope_parameters"] |= {
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 0],
        "partial_rotary_factor": 0.25,
    }
    text |= {
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "output_gate_type": "swish",
    }
    edit_json(folder / "config.json", remove=["dtype"], text_config=text)
    with caplog.at_level(logging.WARNING, "minisgl"):
        assert error_of(folder, twin) < 1e-5
    assert "Leaving out" not in caplog.text


@slow
def test_yarn_from_the_model_card_and_a_head_that_is_tied_outside(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 128, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    settings = {"tie_word_embeddings": True, "attention_bias": True}
    twin = write_checkpoint(tmp_path / "twin", "qwen3_5", rope_parameters=dict(rope), **settings)
    config = write_checkpoint(tmp_path / "plain", "qwen3_5", **settings) / "config.json"
    edit_json(
        config, text_config=json.loads(config.read_text())["text_config"] | {"tie_word_embeddings": False}
    )
    assert error_of(config.parent, twin, hf_overrides={"text_config": {"rope_parameters": rope}}) < 1e-5


@slow
@pytest.mark.parametrize(
    ("family", "stacked"), [("qwen3_5_moe", False), ("qwen3_5_moe", True), ("qwen3_next", False)]
)
def test_fp8_equals_its_twin(tmp_path, family, stacked):
    folder = quantise_checkpoint(twin := write_checkpoint(tmp_path / "twin", family, **FP8_SIZES))
    if stacked:
        edit_tensors(folder, stacked_experts)
    assert error_of(folder, twin) < 1e-5


def record_each(config, folders, group):
    return [
        record(folder, group, tensor_parallel_size=group.size, max_prefill_length=100) for folder in folders
    ]


@slow
@pytest.mark.parametrize("size", [2, 4])
def test_every_rank_equals_transformers(folder_of, tmp_path, size):
    """On four ranks, two hold a copy of each key head."""
    twins = [folder_of(family) for family in ("qwen3_5", "qwen3_next")]
    fp8 = quantise_checkpoint(fp8_twin := write_checkpoint(tmp_path / "twin", "qwen3_5_moe", **FP8_SIZES))
    edit_tensors(fp8, stacked_experts)
    config = Config(str(fp8), tensor_parallel_size=size, **SMALL)
    first, *others = on_ranks(config, record_each, [*twins, fp8])
    for twin, recorded in zip([*twins, fp8_twin], first, strict=True):
        assert errors_against_float32(twin, PROMPTS, *recorded)[0] < 1e-5
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_dummy_weights_give_logits_of_an_ordinary_size(folder_of):
    _, logits = record(folder_of("qwen3_next"), dummy_weight=True)
    assert 0.5 < torch.cat(logits).std() < 2
