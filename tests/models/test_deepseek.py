"""DeepSeek V3 and V3.2, Kimi K2.5 and GLM-4.7-Flash equal transformers, as they are published."""

import json

import pytest
import torch

from minisgl import LLM, SamplingParams, StartupError
from minisgl.attention import dense_latent_backend
from minisgl.config import Config
from minisgl.models.families import model_spec
from tests.checkpoints import GLM, TINY, edit_json, edit_tensors, write_checkpoint
from tests.deepseek_checkpoints import SIZES, YARN, wrap_as_kimi, write_published
from tests.int4_packing import pack_checkpoint
from tests.quantising import quantise_checkpoint
from tests.ranks import on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_greedy,
    reference_model,
    run_and_record,
)

slow = pytest.mark.slow
PROMPTS = random_prompts([150, 45, 5, 70], shared=32)
FLAGS = {"num_pages": 512, "max_running_requests": 4, "max_prefill_length": 100}
FAMILIES = ["deepseek_v3", "deepseek_v32", "glm4_moe_lite"]


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(dense_latent_backend, "_SLICE_NUMBERS_CPU", 2**13)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("deepseek") / "v3", "deepseek_v3")


def record(config, group=None):
    return run_and_record(config, PROMPTS, [4] * len(PROMPTS), group)


def error_of(folder, twin=None, **flags):
    config = Config(str(folder), "float32", **FLAGS | flags)
    recorded = on_ranks(config, record)[0] if config.tensor_parallel_size > 1 else record(config)
    return errors_against_float32(twin or folder, PROMPTS, *recorded)[0]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(tmp_path, family, ranks, caplog):
    assert error_of(write_published(tmp_path, family), tensor_parallel_size=ranks) < 1e-5
    assert "Leaving out" not in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": YARN | {"mscale_all_dim": 0.6}},
        pytest.param({"rope_scaling": {"type": "yarn", "factor": 2.0}, "n_shared_experts": 2}, marks=slow),
        pytest.param({"norm_topk_prob": False, "topk_group": 4, "first_k_dense_replace": 0}, marks=slow),
    ],
)
def test_other_settings(tmp_path, changes):
    assert error_of(write_published(tmp_path, "deepseek_v3", **changes)) < 1e-5


@slow
def test_glm_5_with_yarn(tmp_path):
    config = write_checkpoint(tmp_path, "glm_moe_dsa", **GLM) / "config.json"
    edit_json(config, remove=["rope_parameters"], rope_scaling=YARN, rope_theta=500)
    assert error_of(tmp_path) < 1e-5


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("deepseek_v3", {"page_size": 4, "max_prefill_length": 40}),
        *(pytest.param(one, {"page_size": 1, "max_prefill_length": 7}, marks=slow) for one in FAMILIES),
        *(
            pytest.param(one, {"page_size": 16, "speculative_algorithm": "ngram"}, marks=slow)
            for one in FAMILIES
        ),
    ],
)
def test_greedy_output_with_chunks_cache_hits_and_preemption(tmp_path, family, flags):
    folder, prompts = write_published(tmp_path, family), random_prompts([3, 40, 9, 48, 17], shared=32)
    model = reference_model(folder)
    expected = [reference_greedy(model, prompt, 16) for prompt in prompts]
    with LLM(folder, "float32", num_pages=80 // flags["page_size"], max_running_requests=8, **flags) as llm:
        outputs = llm.generate(prompts * 2, SamplingParams(max_tokens=16, ignore_eos=True))
        totals = llm._engine.scheduler.totals
    assert [output["token_ids"] for output in outputs] == expected * 2
    assert totals.preemptions and totals.cached_tokens


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_kimi_with_its_wrapper_and_4_bit_experts(tmp_path, ranks, caplog):
    sizes = {"n_group": 1, "topk_group": 1, "n_routed_experts": 4, "moe_intermediate_size": 128}
    twin = write_published(tmp_path / "twin", "deepseek_v3", hidden_size=128, **sizes)
    floats = dict.fromkeys(["self_attn", "shared_experts", "layers.0.mlp"])
    packed = pack_checkpoint(twin, "compressed-tensors", 32, True, floats)
    assert error_of(wrap_as_kimi(packed), twin, tensor_parallel_size=ranks) < 1e-5
    assert "Leaving out" not in caplog.text and "Widening" not in caplog.text


@pytest.mark.parametrize("stored", [torch.float32, pytest.param(torch.float8_e8m0fnu, marks=slow)])
def test_block_fp8_with_scales_that_are_powers_of_two(tmp_path, stored):
    sizes = {"hidden_size": 128, "n_routed_experts": 8, "moe_intermediate_size": 128}
    twin = write_published(tmp_path / "twin", "deepseek_v32", **sizes)
    folder, floats = quantise_checkpoint(twin), {}

    def round_scales(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scales, values = tensors[name].log2().round().exp2(), tensors[name.removesuffix("_scale_inv")]
            each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[
                : len(values), : values.shape[1]
            ]
            tensors[name], floats[name.removesuffix("_scale_inv")] = scales.to(stored), values.float() * each
        return tensors

    edit_tensors(folder, round_scales)
    edit_tensors(twin, lambda tensors: tensors | floats)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    published = {"fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic"}
    edit_json(folder / "config.json", quantization_config=settings | published)
    assert error_of(folder, twin) < 1e-5


def test_an_fp8_cache_stays_close(tmp_path):
    """Without experts: among random ones, another choice would outweigh the rounding."""
    folder = write_published(tmp_path, "deepseek_v3", first_k_dense_replace=2)
    assert 1e-3 < error_of(folder, kv_cache_dtype="fp8_e4m3") < 0.1


@slow
def test_bfloat16_is_as_close_to_float32_as_transformers_own(deepseek):
    recorded = record(Config(str(deepseek), "bfloat16", **FLAGS))
    ours, theirs = errors_against_float32(deepseek, PROMPTS, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs


def test_dummy_weights_run_and_deterministic_mode_is_refused(deepseek):
    assert all(one.isfinite().all() for one in record(Config(str(deepseek), dummy_weight=True, **FLAGS))[1])
    with pytest.raises(StartupError, match=r"--deterministic .* latent attention"):
        LLM(deepseek, deterministic=True)


@pytest.mark.parametrize(
    ("version", "key", "value"),
    [
        ("V3", "n_group", 5),
        ("V3", "n_group", 12),
        ("V3", "topk_group", 5),
        ("V3", "topk_method", "group_limited_greedy"),
        ("V3", "scoring_func", "softmax"),
        ("V3", "moe_layer_freq", 2),
        ("V3", "attention_bias", True),
        ("V3", "index_topk", 2048),
        ("V3", "rope_scaling", {"type": "linear", "factor": 2}),
        ("V32", "q_lora_rank", None),
        ("V32", "rope_interleave", False),
        ("V32", "indexer_rope_interleave", True),
    ],
)
def test_what_would_run_as_another_network_is_refused(version, key, value):
    with pytest.raises(StartupError, match=f"^config.json: {key} "):
        model_spec(TINY | SIZES | {"architectures": [f"Deepseek{version}ForCausalLM"], key: value})
