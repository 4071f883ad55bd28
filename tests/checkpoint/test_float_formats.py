"""NVFP4, MXFP4 and FP8 checkpoints that outside packages packed equal their twins, or are refused by name."""

import dataclasses
import functools
import json
import shutil
from functools import partial

import pytest
import torch

from minisgl import LLM, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint, read_spec
from minisgl.checkpoint.weights.loader import fit_to_files, load_weights
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.layers.weights import weight_bytes
from minisgl.models.decoder import Decoder
from minisgl.worker.runtime import choose_runtime
from minisgl_kernels.gemm import quantised
from minisgl_kernels.gemm.four_bit import linear as four_bit
from tests.checkpoints import edit_json, edit_tensors, stacked_experts, write_checkpoint
from tests.float_packers import PROJECTIONS, by_modelopt, compressed, modelopt, modelopt_mixed, plain_fp8
from tests.quantising import held_pieces
from tests.ranks import on_ranks
from tests.reference import errors_against_float32, random_prompts, run_and_record

PROMPTS = random_prompts([20, 3])
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 256, "max_running_requests": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "dense": ("qwen2", {"num_hidden_layers": 1, "intermediate_size": 192}),
    "moe": ("qwen3_moe", EXPERTS | {"num_hidden_layers": 1}),
    "hybrid": ("qwen3_5_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "odd": ("qwen2", {"num_hidden_layers": 1, "intermediate_size": 80}),  # two ranks cut a group
}
FORMATS = {
    "nvfp4": partial(compressed, preset="NVFP4"),
    "mxfp4": partial(compressed, preset="MXFP4A16"),
    "fp8_tensor": partial(compressed, preset="FP8"),
    "fp8_channel": partial(compressed, preset="FP8_DYNAMIC"),
    "fp8_block": partial(compressed, preset="FP8_BLOCK"),
    "plain_fp8": partial(plain_fp8, preset="FP8", scale_name="weight_scale"),
    "plain_fp8_inv": partial(plain_fp8, preset="FP8", scale_name="weight_scale_inv"),
    "plain_fp8_channel": partial(plain_fp8, preset="FP8_DYNAMIC", scale_name="weight_scale"),
    "groups": partial(compressed, FP8_DYNAMIC=r".*_attn\.\w_proj$|lm_head", MXFP4A16=PROJECTIONS),
    "modelopt_nvfp4": partial(modelopt, algorithm="NVFP4", packer=by_modelopt),
    "modelopt_fp8": partial(modelopt, algorithm="FP8", packer=by_modelopt),
    "modelopt_channel": partial(modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN", packer=by_modelopt),
    "modelopt_mixed": partial(modelopt_mixed, packer=by_modelopt),
    "respelt_nvfp4": partial(modelopt, algorithm="NVFP4"),
    "respelt_mixed": modelopt_mixed,
}
QUICK = [
    ("nvfp4", "dense"),
    ("mxfp4", "moe"),
    ("fp8_channel", "dense"),
    ("plain_fp8", "dense"),
    ("respelt_mixed", "hybrid"),
]
ALL = [(name, model) for name in FORMATS if "respelt" not in name for model in ("dense", "moe")]
ALL += [("modelopt_mixed", "hybrid")]
CASES = QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in ALL if case not in QUICK]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Returns a format's twin and checkpoint."""

    @functools.cache
    def floats(model):
        family, sizes = MODELS[model]
        return write_checkpoint(tmp_path_factory.mktemp(model), family, **sizes)

    @functools.cache
    def pair(name, model):
        twin = shutil.copytree(floats(model), tmp_path_factory.mktemp(name) / model)
        return twin, FORMATS[name](twin)

    return pair


def record(folder, config, group=None):
    return run_and_record(dataclasses.replace(config, model_path=str(folder)), PROMPTS, [3, 3], group)


def record_all(config, folders, group):
    return [record(folder, config, group) for folder in folders]


def assert_equals_twin(twin, folder):
    assert errors_against_float32(twin, PROMPTS, *record(folder, Config(str(folder), **SMALL)))[0] < 1e-5


def as_on_a_gpu(folder, group, with_files=True):
    config = Config(str(folder), "float32", dry_run=True, gpu_memory_gib=80)
    checkpoint = open_checkpoint(config)
    files = WeightFiles(checkpoint)
    spec = fit_to_files(checkpoint.spec, files, Group())
    runtime = choose_runtime(config, spec, group, files if with_files else None)
    model = Decoder(spec, dataclasses.replace(runtime, device=torch.device("cpu")))
    if with_files:
        load_weights(model, files)
    return model


def widened(part):
    return (four_bit if isinstance(part, four_bit.FourBit) else quantised).dequantise(part, torch.float32)


@pytest.mark.parametrize(("name", "model"), CASES)
def test_logits_equal_those_of_the_twin(packed, name, model):
    assert_equals_twin(*packed(name, model))


@pytest.mark.parametrize(("name", "model"), CASES)
def test_each_rank_keeps_its_shard_packed_and_the_config_alone_tells_its_bytes(packed, name, model):
    twin, folder = packed(name, model)
    for group in (Group(), Group(0, 2), Group(1, 2)):
        expected, loaded = held_pieces(as_on_a_gpu(twin, group)), as_on_a_gpu(folder, group)
        expected = {(piece.name, piece.shard): part for piece, part in expected.items()}
        for piece, part in held_pieces(loaded).items():
            torch.testing.assert_close(widened(part), expected[piece.name, piece.shard], rtol=1e-6, atol=0)
            is_packed = piece.module.endswith(("_proj", "in_proj_qkv", "in_proj_z"))
            is_packed |= piece.module == "lm_head" and ("mixed" in name or name == "groups")
            assert isinstance(part, torch.Tensor) != is_packed, piece.name
        assert weight_bytes(as_on_a_gpu(folder, group, with_files=False)) == weight_bytes(loaded)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_ranks_equal_the_twin(packed):
    twins, folders = zip(*(packed(*case) for case in [*ALL, ("nvfp4", "odd")]), strict=True)
    first, second = on_ranks(Config(str(folders[0]), tensor_parallel_size=2, **SMALL), record_all, folders)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for twin, recorded in zip(twins, first, strict=True):
        assert errors_against_float32(twin, PROMPTS, *recorded)[0] < 1e-5, twin


def test_a_shard_that_cuts_a_group_has_the_same_weights(packed):
    twin, folder = packed("nvfp4", "odd")
    expected = held_pieces(as_on_a_gpu(twin, Group(1, 2)))
    for piece, part in held_pieces(as_on_a_gpu(folder, Group(1, 2))).items():
        torch.testing.assert_close(widened(part), expected[piece], rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["groups", "modelopt_mixed"])
def test_a_quantised_head_counts_though_the_config_ties_it(packed, tmp_path, name):
    twin, folder = packed(name, "dense")
    edit_json(
        (folder := shutil.copytree(folder, tmp_path / "model")) / "config.json", tie_word_embeddings=True
    )
    assert_equals_twin(twin, folder)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("nvfp4", "weight_scale", None, "lacks the tensor {}"),
        ("nvfp4", "weight_global_scale", None, "lacks the tensor {}"),
        ("nvfp4", "weight_global_scale", lambda one: one.repeat(2), r"{} .* F32 \[2\]"),
        ("nvfp4", "weight_scale", lambda one: one[:, :2], r"{} .* scales of shape \[192, 4\]"),
        ("nvfp4", "weight_scale", lambda one: one.view(torch.uint8), "{} .* is U8"),
        ("respelt_nvfp4", "weight_scale_2", None, "lacks the tensor {}"),
        ("respelt_nvfp4", "weight", lambda one: one.T, "{} .* pairs of 4-bit floats"),
        ("respelt_nvfp4", "pre_quant_scale", lambda _: torch.ones(64), "has {}, but"),
        ("mxfp4", "weight_scale", lambda one: one.float(), "{} .* U8 scales"),
        ("mxfp4", "weight_global_scale", lambda _: torch.ones(1), "has {}, but"),
        ("fp8_channel", "weight_scale", None, "lacks the tensor {}"),
        ("fp8_channel", "weight_scale", lambda one: one[0], r"{} .* scales of shape \[192\]"),
        ("fp8_channel", "weight", lambda one: one.float(), "{} holds floats"),
        ("plain_fp8", "weight_scale", None, "lacks the tensor {}"),
        ("plain_fp8", "weight_scale", lambda one: one.repeat(2, 1), r"{} .* scales of shape \[\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused(packed, tmp_path, name, tensor, change, message):
    def spoil(tensors):
        stored = tensors.pop(f"{UP}.{tensor}", None)
        return tensors | ({f"{UP}.{tensor}": change(stored).contiguous()} if change else {})

    edit_tensors(folder := shutil.copytree(packed(name, "dense")[1], tmp_path / "model"), spoil)
    with pytest.raises(StartupError, match=message.format(f"{UP}.{tensor}")):
        LLM(folder, **SMALL)


def test_fbgemm_fp8_is_fp8_by_channel(packed, tmp_path):
    twin, folder = packed("plain_fp8_channel", "dense")
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    edit_json(
        (folder := shutil.copytree(folder, tmp_path / "model")) / "config.json", quantization_config=settings
    )
    assert_equals_twin(twin, folder)


def test_quantised_experts_in_a_stack_are_refused(packed, tmp_path):
    folder = shutil.copytree(packed("fp8_channel", "moe")[1], tmp_path / "model")
    edit_tensors(folder, stacked_experts)
    with pytest.raises(StartupError, match=r"quantised stacks, .* gate_proj\.weight_scale: .* one by one"):
        LLM(folder, **SMALL)


def quantisation_of(tiny_llama, folder, in_config, in_file):
    settings = json.loads((tiny_llama / "config.json").read_text())
    edit_json(folder / "config.json", **settings, quantization_config=in_config)
    if in_file:
        edit_json(folder / "hf_quant_config.json", **in_file)
    return read_spec(Config(str(folder))).quantisation


NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
SKIPPED = ["lm_head", "model.layers.1.self_attn*", "*.mlp.gate"]


@pytest.mark.parametrize(
    ("in_config", "in_file"),
    [
        (None, {"producer": {"name": "modelopt"}, "quantization": NVFP4 | {"exclude_modules": SKIPPED}}),
        (NVFP4 | {"quant_method": "modelopt", "ignore": SKIPPED}, None),
        (NVFP4 | {"ignore": SKIPPED}, None),
        ({"quant_method": "modelopt_fp4"}, {"quantization": NVFP4 | {"exclude_modules": SKIPPED}}),
        ({"quantization": NVFP4 | {"exclude_modules": SKIPPED}}, {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_modelopts_settings_are_found_wherever_they_stand(tiny_llama, tmp_path, in_config, in_file):
    found = quantisation_of(tiny_llama, tmp_path, in_config, in_file)
    for module in ("model.layers.10.self_attn.q_proj", "model.layers.1.mlp.gate_proj"):
        assert found.scheme_of(module).format == "modelopt_nvfp4"
    for module in ("lm_head", "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.gate"):
        assert found.scheme_of(module) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ' is not supported"),
        ({"quant_algo": "FP8_PB_WO"}, "quant_algo 'FP8_PB_WO' is not supported"),
        (NVFP4 | {"group_size": 32}, "group_size 32"),
        (NVFP4 | {"pre_quant_scale": True}, "pre_quant_scale"),
        (NVFP4 | {"exclude_modules": "lm_head"}, "exclude_modules"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
    ],
)
def test_modelopts_other_settings_are_refused_by_name(tiny_llama, tmp_path, settings, message):
    with pytest.raises(StartupError, match=message):
        quantisation_of(tiny_llama, tmp_path, None, {"quantization": settings})
