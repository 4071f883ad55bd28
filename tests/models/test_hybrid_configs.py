"""How the configs of Qwen3.5 and Qwen3-Next are read, wrapped or not, and what is refused."""

import dataclasses
import json

import pytest
import torch

from minisgl import StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint, read_spec
from minisgl.config import Config
from minisgl.core.model_spec import GatedDeltaSpec
from minisgl.core.quantisation import Quantisation
from minisgl.distributed.group import Group
from minisgl.layers.weights import weights_of
from minisgl.models.decoder import Decoder
from minisgl.models.families import model_spec
from minisgl.worker.runtime import choose_runtime
from minisgl_kernels.gemm.quantised import Quantised
from minisgl_kernels.recurrent.sizes import HEAD_SIZES
from tests.checkpoints import EOS, HYBRID_MOE, TINY

TEXT = TINY | HYBRID_MOE
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def wrapped(text=None, **outer):
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": TEXT | (text or {}),
    } | outer


def config_for(folder, settings, **flags):
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text("{}")
    return Config(str(folder), dummy_weight=True, **flags)


def test_a_wrapped_config_describes_the_same_model_as_its_text_alone():
    assert model_spec(wrapped()) == model_spec(TEXT | {"architectures": ["Qwen3_5MoeForCausalLM"]})


def test_shared_keys_count_inside_or_outside():
    shared = {"tie_word_embeddings": True, "quantization_config": FP8, "dtype": "bfloat16"}
    for config in (wrapped(shared), wrapped(**shared), wrapped({"tie_word_embeddings": False}, **shared)):
        spec = model_spec(config)
        assert (spec.tied_embeddings, spec.quantisation, spec.stored_dtype) == (
            True,
            Quantisation("fp8"),
            "bfloat16",
        )


def test_eos_ids_come_from_both_levels(tmp_path):
    assert open_checkpoint(config_for(tmp_path, wrapped(eos_token_id=[3]))).eos_ids == {3, EOS}


@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_overrides_reach_the_language_model_however_they_are_nested(tmp_path, is_wrapped, nested):
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}}
    settings = wrapped(text, tie_word_embeddings=False)
    settings = settings if is_wrapped else settings.pop("text_config") | settings
    changes = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "tie_word_embeddings": True}
    spec = read_spec(
        config_for(tmp_path, settings, hf_overrides={"text_config": changes} if nested else changes)
    )
    rope = spec.layers[1].mixer.rope
    assert (rope.size, rope.theta, rope.scaling.factor) == (8, 1e7, 4)
    assert spec.max_positions == 2048 and spec.tied_embeddings


def test_without_layer_types_every_fourth_layer_attends():
    spec = model_spec(wrapped({"layer_types": None, "num_hidden_layers": 8}))
    assert [isinstance(layer.mixer, GatedDeltaSpec) for layer in spec.layers] == [True, True, True, False] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            wrapped({"layer_types": ["linear_attention", "mamba", "full_attention"]}),
            "layer_types has 'mamba'",
        ),
        (wrapped({"layer_types": ["linear_attention"] * 3}), "no full_attention layer"),
        (wrapped({"attn_output_gate": False}), "attn_output_gate False"),
        (wrapped({"output_gate_type": "sigmoid"}), "output_gate_type 'sigmoid'"),
        (wrapped({"mamba_ssm_dtype": "float64"}), "mamba_ssm_dtype 'float64'"),
        (wrapped({"hidden_act": "gelu"}), "hidden_act 'gelu'"),
        (wrapped({"norm_topk_prob": False}), "norm_topk_prob False"),
        (wrapped({"linear_conv_kernel_dim": 3}), "linear_conv_kernel_dim 3"),
        (wrapped({"linear_num_key_heads": 3}), "linear_num_key_heads must divide"),
        (wrapped({"linear_key_head_dim": 96}), f"linear_key_head_dim 96 .* takes {str(HEAD_SIZES)[1:-1]}$"),
        (wrapped({"linear_value_head_dim": 256}), "linear_value_head_dim 256"),
        (wrapped(text_config=[]), "text_config must be an object"),
        (
            wrapped(rope_scaling={"rope_type": "yarn", "factor": 4}),
            "rope_scaling .* move it into text_config",
        ),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        model_spec(config)


def test_ranks_must_divide_the_linear_heads_too(tmp_path):
    config = config_for(tmp_path, wrapped({"linear_num_value_heads": 6}), tensor_parallel_size=4)
    with pytest.raises(StartupError, match=r"6 heads and 2 KV heads evenly; it takes 1, 2$"):
        read_spec(config)


@pytest.mark.parametrize(
    ("outer", "flags"), [({}, {}), ({"quantization_config": FP8}, {}), ({}, {"quantization": "fp8"})]
)
def test_fp8_leaves_the_small_projections_as_floats_and_floats_take_one_gemm(tmp_path, outer, flags):
    settings = wrapped({"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}, **outer)
    config = config_for(tmp_path, settings, dry_run=True, gpu_memory_gib=80, **flags)
    runtime = choose_runtime(config, spec := read_spec(config), Group(), None)
    model = Decoder(spec, dataclasses.replace(runtime, device=torch.device("meta")))
    is_fp8 = bool(outer or flags)
    for weight in weights_of(model):
        for piece in weight.pieces:
            is_large = "_proj" in piece.name and not piece.name.endswith(("_a.weight", "_b.weight"))
            assert isinstance(weight.tensors, Quantised) == (is_fp8 and is_large), piece.name
    assert (model.mixers[0].ba is not None) == is_fp8
