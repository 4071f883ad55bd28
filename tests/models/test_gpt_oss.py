"""gpt-oss equals transformers, in MXFP4 as published and in floats."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES, hf_config
from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.formats.selection import format_of
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.layers.moe import MixtureOfExperts
from minisgl.layers.weights import Runtime
from minisgl.models.families import model_spec
from minisgl_kernels.gemm.four_bit.linear import FourBit
from tests.check.test_check import SHORT, UNCHECKED, check, mean_errors  # noqa: F401 (a fixture)
from tests.checkpoints import edit_json, edit_tensors
from tests.gpt_oss_files import write_gpt_oss
from tests.ranks import on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_logits,
    reference_model,
    run_and_record,
)
from tests.worker.test_tuned_path import TINY, replayed  # noqa: F401 (a fixture)

SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 1024, "max_running_requests": 4}
PROMPTS, COUNTS = random_prompts([1, 60, 3, 45], shared=32), [16, 4, 3, 5]
EXPERTS = "model.layers.0.mlp.experts"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss"))


def record(folder, group=None, **flags):
    return run_and_record(Config(str(folder), **SMALL | flags), PROMPTS, COUNTS, group)


@pytest.mark.parametrize("packed", [False, True])
def test_logits_across_chunks_and_past_the_window(folders, packed, caplog):
    assert (
        errors_against_float32(folders[0], PROMPTS, *record(folders[packed], max_prefill_length=7))[0] < 1e-5
    )
    assert "Leaving out" not in caplog.text and "Widening" not in caplog.text


@slow
@pytest.mark.parametrize(
    "flags", [{"page_size": 4, "num_pages": 36}, {"deterministic": True}, {"speculative_algorithm": "ngram"}]
)
def test_greedy_output_with_cache_hits_and_preemption(folders, flags):
    prompts, model = random_prompts([5, 60, 50, 65], shared=40), reference_model(folders[0])
    with LLM(folders[1], **SMALL | flags) as llm:
        outputs = llm.generate(prompts, greedy := SamplingParams(max_tokens=40, ignore_eos=True))
        assert llm._engine.scheduler.totals.preemptions or "num_pages" not in flags
        prompts += [prompts[3] + [7] * 9] * 2
        outputs += llm.generate(prompts[4:5], greedy) + llm.generate(prompts[5:], greedy)
    assert outputs[-1]["cached_tokens"] >= 64
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output["token_ids"] == reference_logits(model, prompt, output["token_ids"]).argmax(1).tolist()


def record_each(config, folders, group):
    return [record(folder, group, tensor_parallel_size=group.size) for folder in folders]


@slow
@pytest.mark.parametrize("size", [2, 4])
def test_every_rank_equals_transformers(folders, size):
    first, *others = on_ranks(
        Config(str(folders[0]), tensor_parallel_size=size, **SMALL), record_each, folders
    )
    for recorded in first:
        assert errors_against_float32(folders[0], PROMPTS, *recorded)[0] < 1e-5
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "widths", [[2880], [1440] * 2, [736, 704] * 2, [384, 352, 352, 352] * 2], ids=lambda widths: len(widths)
)
def test_the_published_width_stays_packed_on_every_rank(widths):
    spec, edge = model_spec(hf_config(SHAPES["gpt-oss-20b"])), 0
    for rank, width in enumerate(widths):
        runtime = Runtime(torch.device("meta"), torch.bfloat16, Group(rank, len(widths)))
        runtime = dataclasses.replace(runtime, format_of=lambda piece: format_of(piece, spec, None))
        layer = MixtureOfExperts("model.layers.0.mlp", 2880, spec.layers[0].mlp, runtime)
        assert isinstance(layer.gate_up.tensors, FourBit) and isinstance(layer.down.tensors, FourBit)
        assert layer.down.pieces[0].shard == range(edge, edge := edge + width)


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_gpt_oss.py runs the real thing")
@pytest.mark.parametrize("packed", [False, True])
def test_the_triton_path(tmp_path, replayed, packed):  # noqa: F811
    pair, prompts = write_gpt_oss(tmp_path, **TINY, intermediate_size=96), random_prompts([3, 20])
    config = Config(str(pair[packed]), "float32", num_pages=256, max_running_requests=4)
    assert errors_against_float32(pair[0], prompts, *run_and_record(config, prompts, [5, 2]))[0] < 1e-5
    assert any(size.tokens == 1 for size, _ in replayed)


@slow
def test_16_bits_and_an_fp8_cache(folders):
    recorded = record(folders[1], dtype="bfloat16")
    ours, theirs = errors_against_float32(folders[0], PROMPTS, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs
    assert (
        1e-4
        < errors_against_float32(folders[0], PROMPTS, *record(folders[1], kv_cache_dtype="fp8"))[0]
        < 0.15
    )


@slow
@pytest.mark.parametrize(("packed", "flags"), [(True, {}), (False, {"quantization": "fp8"})])
def test_dummy_weights_give_logits_of_an_ordinary_size(folders, packed, flags):
    assert 0.5 < torch.cat(record(folders[packed], dummy_weight=True, **flags)[1]).std() < 2


@slow
def test_floats_are_quantised_as_they_load(folders):
    assert (
        1e-4 < errors_against_float32(folders[0], PROMPTS, *record(folders[0], quantization="fp8"))[0] < 0.25
    )


@slow
@pytest.mark.parametrize("packed", [False, True])
def test_check_compares_with_transformers_own_reading(check, folders, packed):  # noqa: F811
    status, report = check(folders[packed], f"{SHORT} --dtype float32 --device cpu")
    assert status == 0 and max(mean_errors(report)) < 1e-4 and UNCHECKED not in report


@pytest.mark.parametrize(
    ("lacking", "message"),
    [
        ("down_proj_bias", r"in stacks, none of which holds their down_proj\.bias"),
        ("down_proj_scales", r"can't read their down_proj\.weight_scale: down_proj_bias is BF16 \[5, 64\]"),
        ("quantization_config", "quantised stacks, .* with quant_method mxfp4"),
    ],
)
def test_stacks_that_cannot_be_read_are_refused(folders, tmp_path, lacking, message):
    folder = shutil.copytree(folders[1], tmp_path / "model")
    edit_tensors(
        folder, lambda tensors: {name: tensors[name] for name in tensors.keys() - {f"{EXPERTS}.{lacking}"}}
    )
    edit_json(folder / "config.json", remove=[lacking])
    with pytest.raises(StartupError, match=message):
        LLM(folder, **SMALL)


def test_the_config_has_transformers_defaults():
    full = json.loads(transformers.GptOssConfig(architectures=["GptOssForCausalLM"]).to_json_string())
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    assert model_spec(
        {key: full[key] for key in ("architectures", "num_local_experts", *sizes)}
    ) == model_spec(full)
    with pytest.raises(StartupError, match="swiglu_alpha"):
        model_spec(full | {"swiglu_alpha": 1.0})
