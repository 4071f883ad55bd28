"""SmolLM3, GLM-4.x MoE and Mistral 3 equal transformers, in the spellings of their published files."""

import json
import logging
import shutil
from functools import cache, partial

import pytest
import torch

from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint, read_spec
from minisgl.checkpoint.weights.kv_scales import read_kv_scales
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.models.families import model_spec
from minisgl.text.tokenization.tokenizer import load_tokenizer
from tests import small_families as files
from tests.check.test_check import SHORT, UNCHECKED, check, mean_errors  # noqa: F401
from tests.checkpoints import CHAT_TEMPLATE, TINY, edit_json, edit_tensors
from tests.float_packers import compressed
from tests.mistral_files import write_own_files
from tests.ranks import on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_logits,
    reference_model,
    run_and_record,
)
from tests.worker.test_tuned_path import replayed  # noqa: F401

slow = pytest.mark.slow
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 512, "max_running_requests": 4}
PROMPTS, COUNTS = random_prompts([1, 70, 14, 40], shared=32), [3, 3, 5, 2]


def write_glm4_fp8(root):
    twin, _ = files.write_glm4(root, attention_bias=False, use_qk_norm=False, n_group=4, topk_group=2)
    return twin, compressed(twin, "FP8_DYNAMIC")


WRITERS = {
    "smollm3": files.write_smollm3,
    "glm4": files.write_glm4,
    "ministral_fp8": files.write_ministral_fp8,
    "smollm3_windows": partial(files.write_smollm3, use_sliding_window=True, sliding_window=9, mlp_bias=True),
    "glm4_fp8": write_glm4_fp8,
    "magistral": files.write_magistral,
    "ministral": partial(files.write_ministral, sliding_window=19),
}
MAIN = list(WRITERS)[:3]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Gives a model's twin and its published folder."""
    return cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


def record(folder, group=None, **flags):
    config = Config(str(folder), **SMALL | {"max_prefill_length": 23} | flags)
    return run_and_record(config, PROMPTS, COUNTS, group)


def error_of(twin, folder, **flags):
    return errors_against_float32(twin, PROMPTS, *record(folder, **flags))[0]


@pytest.mark.parametrize("name", [one if one in MAIN else pytest.param(one, marks=slow) for one in WRITERS])
def test_logits_and_no_warning_of_tensors_left_out(folders, name, caplog):
    with caplog.at_level(logging.WARNING, "minisgl"):
        assert error_of(*folders(name)) < 1e-5
    assert "Leaving out" not in caplog.text


@slow
@pytest.mark.parametrize("flags", [{}, {"deterministic": True}, {"speculative_algorithm": "ngram"}], ids=str)
@pytest.mark.parametrize("name", [*MAIN, "smollm3_windows"])
def test_greedy_output_with_cache_hits_and_preemption(folders, name, flags):
    twin, folder = folders(name)
    prompts, model = random_prompts([1, 40, 7, 33, 48], shared=32), reference_model(twin)
    with LLM(folder, **SMALL | {"page_size": 4, "num_pages": 20, "max_prefill_length": 7} | flags) as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=24, ignore_eos=True))
        totals = llm._engine.scheduler.totals
    assert totals.preemptions and totals.cached_tokens
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output["token_ids"] == reference_logits(model, prompt, output["token_ids"]).argmax(1).tolist()


def record_each(config, folders, group):
    return [record(folder, group, tensor_parallel_size=group.size) for folder in folders]


@slow
def test_two_ranks(folders):
    twins, published = zip(*map(folders, WRITERS), strict=True)
    first, second = on_ranks(Config(str(twins[0]), tensor_parallel_size=2, **SMALL), record_each, published)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    for twin, recorded in zip(twins, first, strict=True):
        assert errors_against_float32(twin, PROMPTS, *recorded)[0] < 1e-5


@slow
@pytest.mark.parametrize("name", MAIN)
def test_an_fp8_cache_and_dummy_weights(folders, name):
    assert 1e-4 < error_of(*folders(name), kv_cache_dtype="fp8_e4m3") < 0.25
    assert 0.5 < torch.cat(record(folders(name)[1], dummy_weight=True)[1]).std() < 2


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test runs the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything
@pytest.mark.parametrize("name", ["smollm3", "glm4", "ministral"])
def test_triton_kernels_in_the_interpreter(folders, replayed, name):  # noqa: F811
    assert error_of(*folders(name), max_prefill_length=40) < 1e-5
    assert replayed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("write", [files.write_smollm3, files.write_glm4, files.write_ministral])
def test_bfloat16_on_a_gpu_is_as_close_to_float32_as_transformers_own(tmp_path, write):
    twin, folder = write(tmp_path, hidden_size=512, head_dim=128, intermediate_size=1024)
    prompts = random_prompts([1, 300, 14, 200], shared=128)
    config = Config(str(folder), "bfloat16", num_pages=2048, max_running_requests=4, max_prefill_length=130)
    recorded = run_and_record(config, prompts, [24] * len(prompts))
    ours, theirs = errors_against_float32(twin, prompts, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs


@slow
@pytest.mark.parametrize("name", [*MAIN, "glm4_fp8", "magistral"])
def test_the_check_passes(folders, check, name):  # noqa: F811
    status, report = check(folders(name)[1], f"{SHORT} --dtype float32 --device cpu")
    assert status == 0 and max(mean_errors(report)) < 1e-4
    assert (UNCHECKED in report) == (name == "glm4_fp8")


@pytest.mark.parametrize("apply_scale", [False, pytest.param(True, marks=slow)])
def test_ministral_in_mistrals_own_files(tmp_path, caplog, apply_scale):
    rope = {"mscale_all_dim": 0.0 if apply_scale else 1.0}
    twin, _ = files.write_ministral(tmp_path, rope, tie_word_embeddings=True)
    vision = ("vision_encoder.ln_pre", "vision_language_adapter.w_in", "patch_merger.merging_layer")
    extra = {f"{name}.weight": torch.ones(2) for name in (*vision, "pre_mm_projector_norm")}
    for kind, scale in {"q": 4.0, "k": 2.0, "v": 0.5}.items():
        extra[f"layers.0.attention.{kind}_fake_quantizer.qscale_act"] = torch.tensor(scale)
    length = {"original_max_position_embeddings": files.ORIGINAL_LENGTH}
    (own := tmp_path / "own").mkdir()
    write_own_files(
        files.in_static_fp8(twin),
        own,
        extra,
        tied_embeddings=True,
        yarn=length | {"factor": 32, "apply_scale": apply_scale, "beta": 4, "alpha": 0.5},
        llama_4_scaling=length | {"beta": 0.3},
        quantization={"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
        vision_encoder={"hidden_size": 8},
    )
    with caplog.at_level(logging.WARNING, "minisgl"):
        assert error_of(twin, own) < 1e-5
    assert "Leaving out" not in caplog.text
    stored = WeightFiles(open_checkpoint(Config(str(own))))
    assert read_kv_scales("model.layers.0.self_attn", 2, stored).tolist() == [[2, 2], [0.5, 0.5]]

    params = json.loads((own / "params.json").read_text())
    for key, change, named in [
        ("quantization", {"qscheme_weight": "BLOCK"}, "qscheme_weight"),
        ("quantization", {"qformat_weight": "int8"}, "qformat_weight"),
        ("yarn", {"ramp": 1}, "ramp"),
        ("llama_4_scaling", {"original_max_position_embeddings": 8}, "the same original_max"),
    ]:
        edit_json(own / "params.json", **params | {key: params[key] | change})
        with pytest.raises(StartupError, match=f"^params.json: .*{named}"):
            read_spec(Config(str(own)))


@slow
def test_only_the_mtp_layer_is_skipped_in_silence(tmp_path, caplog):
    _, folder = files.write_glm4(tmp_path)
    names = ("model.layers.30.enorm.weight", "model.layers.1.mlp.others.3.up_proj.weight")
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(2) for name in names})
    with caplog.at_level(logging.WARNING, "minisgl"):
        record(folder)
    assert "Leaving out 2 tensors" in caplog.text


def test_a_template_that_only_the_processor_has(folders, tmp_path):
    folder = shutil.copytree(folders("ministral_fp8")[1], tmp_path / "model")
    edit_json(folder / "chat_template.json", chat_template="{{ messages }}")
    assert load_tokenizer(open_checkpoint(Config(str(folder)))).chat_template == CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert load_tokenizer(open_checkpoint(Config(str(folder)))).chat_template == "{{ messages }}"


def spec_of(architecture, **settings):
    return model_spec(TINY | {"architectures": [architecture], "num_hidden_layers": 8} | settings)


def test_smollm3_without_lists_of_layers():
    spec = spec_of("SmolLM3ForCausalLM", sliding_window=9, use_sliding_window=True)
    assert [layer.mixer.rope is None for layer in spec.layers] == [False, False, False, True] * 2
    assert [layer.mixer.window for layer in spec.layers] == [None, None, None, 9] * 2
    assert spec.tied_embeddings and spec.layers[0].mixer.rope.theta == 2e6
    assert not any(layer.mixer.window for layer in spec_of("SmolLM3ForCausalLM", sliding_window=9).layers)


def test_a_beta_of_zero_scales_no_query():
    rope = files.MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.0}
    assert spec_of("Ministral3ForCausalLM", rope_parameters=rope).layers[0].mixer.query_scaling is None


@pytest.mark.parametrize(
    ("architecture", "settings", "named"),
    [
        ("SmolLM3ForCausalLM", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("SmolLM3ForCausalLM", {"no_rope_layers": [3, 7] * 4}, "no_rope_layers"),
        ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 1}, "no_rope_layers"),
        ("Glm4MoeForCausalLM", {"scoring_func": "softmax"}, "scoring_func"),
        ("Mistral3ForConditionalGeneration", {"text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ("Ministral3ForCausalLM", {}, "lacks 'rope_parameters'"),
        ("Ministral3ForCausalLM", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "original_max"),
    ],
)
def test_bad_settings_are_named(architecture, settings, named):
    with pytest.raises(StartupError, match=named):
        spec_of(architecture, **settings)
