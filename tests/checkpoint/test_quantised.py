"""Quantised checkpoints equal their dequantised twins, and nothing loads as something else."""

import pytest
import safetensors.torch
import torch

from minisgl import LLM, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.loader import load_weights
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.models.decoder import Decoder
from minisgl.worker.memory import sizes
from minisgl.worker.model_setup import plan_models
from minisgl.worker.runtime import choose_runtime
from minisgl_kernels.card import describe
from minisgl_kernels.gemm.four_bit.linear import Kind
from minisgl_kernels.gemm.quantised import FP8, Quantised, dequantise
from tests.checkpoints import GLM, edit_json, write_checkpoint
from tests.quantising import as_floats, block_fp8, held_pieces, write_quantised_models
from tests.reference import errors_against_float32, random_prompts, run_and_record

PROMPTS = random_prompts([40, 3])
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 512, "max_running_requests": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_quantised_models(tmp_path_factory.mktemp("quantised"))


def error_against(twin, folder, **flags):
    recorded = run_and_record(Config(str(folder), **SMALL | flags), PROMPTS, [4, 4])
    return errors_against_float32(twin, PROMPTS, *recorded)[0]


def held_as_on_a_gpu(folder, group, **flags):
    config = Config(str(folder), "float32", dry_run=True, gpu_memory_gib=80, **flags)
    checkpoint = open_checkpoint(config)
    runtime = choose_runtime(config, checkpoint.spec, group, files := WeightFiles(checkpoint))
    model = Decoder(checkpoint.spec, type(runtime)(**vars(runtime) | {"device": torch.device("cpu")}))
    load_weights(model, files)
    return held_pieces(model)


@pytest.mark.parametrize("name", ["qwen3", "minimax_m2", "glm_moe_dsa"])
def test_logits_equal_those_of_the_twin(models, name):
    assert error_against(*models[name]) < 1e-5


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", ["qwen3", "minimax_m2", "glm_moe_dsa"])
def test_each_rank_keeps_its_share_quantised_also_where_it_cuts_a_block(models, name, size):
    twin, folder = models[name]
    for group in (Group(rank, size) for rank in range(size)):
        expected, held = held_as_on_a_gpu(twin, group), held_as_on_a_gpu(folder, group)
        for piece, part in held.items():
            assert torch.equal(as_floats(part), expected[piece])
            if ".experts." in piece.name:
                assert part.kind is Kind.INT4 if name == "glm_moe_dsa" else part.values.dtype == FP8
            elif "o_proj" in piece.name:
                assert part.values.dtype == FP8


def test_the_flag_quantises_floats_as_they_load_in_the_same_blocks_on_any_rank(tmp_path):
    folder = write_checkpoint(tmp_path, intermediate_size=384)
    whole = {
        p.name: dequantise(part, torch.float32)
        for p, part in held_as_on_a_gpu(folder, Group(), quantization="fp8").items()
    }
    for piece, part in held_as_on_a_gpu(folder, Group(1, 2), quantization="fp8").items():
        assert isinstance(part, Quantised) == ("_proj" in piece.name)
        assert torch.equal(dequantise(part, torch.float32), whole[piece.name][piece.held])
    assert 1e-3 < error_against(folder, folder, quantization="fp8") < 0.1


def test_the_plan_counts_a_workspace_for_fp8_only_on_a_card_that_widens_it(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, intermediate_size=384)
    config = Config(str(folder), "float16", dry_run=True, gpu_memory_gib=80, quantization="fp8")
    spec, workspaces = open_checkpoint(config).spec, []
    for capability in (80, 89):
        monkeypatch.setattr(sizes, "card_of", lambda _, capability=capability: describe(100, capability, 0))
        workspaces.append(plan_models(config, Group(), [(spec, None)])[1].parts["workspaces"])
    assert workspaces[0] - workspaces[1] == 2 * 384 * spec.hidden_size * 2


def test_an_fp8_cache_takes_a_quarter_of_float32_and_stays_close(tiny_llama):
    assert 1e-3 < error_against(tiny_llama, tiny_llama, kv_cache_dtype="fp8_e4m3") < 0.05
    plans = [
        LLM(tiny_llama, kv_cache_dtype=kind, **SMALL)._engine.executor.memory for kind in ("auto", "fp8")
    ]
    assert plans[0].parts["KV"] == 4 * plans[1].parts["KV"]


def test_a_latent_fp8_cache_stays_close(tmp_path):
    """Every key is chosen: among a dozen random ones, another choice would outweigh the rounding."""
    folder = write_checkpoint(tmp_path, "glm_moe_dsa", **GLM | {"index_topk": 128})
    assert 1e-3 < error_against(folder, folder, kv_cache_dtype="fp8_e4m3") < 0.1


NAME = "model.layers.1.mlp.up_proj.weight"
EIGHT_BITS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("change", "quantisation", "message"),
    [
        (lambda values, scales: (values, None), EIGHT_BITS, f"lacks the tensor {NAME}_scale_inv"),
        (
            lambda values, scales: (values, scales.repeat(2, 1)),
            EIGHT_BITS,
            f"{NAME}_scale_inv .* scales of shape",
        ),
        (lambda values, scales: (values[1:], scales), EIGHT_BITS, f"{NAME} .* FP8 of shape"),
        (lambda values, scales: (values.float(), scales), EIGHT_BITS, f"{NAME} holds floats"),
        (lambda values, scales: (values.to(torch.float8_e5m2), scales), EIGHT_BITS, f"{NAME} .* F8_E5M2"),
        (
            lambda values, scales: (values.view(torch.int8), scales),
            {"quant_method": "w4afp8"},
            f"{NAME} .* I8",
        ),
        (lambda values, scales: (values, scales), None, f"{NAME} .* F8_E4M3"),
        (lambda values, scales: (values, scales), {"quant_method": "hqq"}, "quant_method 'hqq'"),
        (lambda values, scales: (values, scales.repeat(2, 2)), {"quant_method": "fp8"}, f"{NAME}_scale"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, change, quantisation, message):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors[NAME], tensors[f"{NAME}_scale_inv"] = change(*block_fp8(tensors[NAME], 128)[:2])
    safetensors.torch.save_file({name: t for name, t in tensors.items() if t is not None}, file)
    edit_json(tmp_path / "config.json", quantization_config=quantisation)
    with pytest.raises(StartupError, match=message):
        LLM(tmp_path)


def test_a_flag_that_contradicts_the_checkpoint_is_refused(models):
    for folder in models["minimax_m2"]:
        with pytest.raises(StartupError, match="--quantization w4afp8 does not match"):
            LLM(folder, quantization="w4afp8")
