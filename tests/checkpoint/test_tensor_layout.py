"""Tensors are found behind a wrapper's prefix and in stacks of experts, and keep their bits."""

import shutil

import pytest
import torch

from minisgl import StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.loader import check_weights, load_weights
from minisgl.checkpoint.weights.tensor_layout import wrapper_renames
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Decoder
from tests.checkpoints import edit_tensors, stacked_experts, write_checkpoint
from tests.quantising import held_pieces, quantise_checkpoint

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("saved"), "qwen3_5_moe_text", moe_intermediate_size=100)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def loaded(folder):
    checkpoint = open_checkpoint(Config(str(folder)))
    spec, files = checkpoint.spec, WeightFiles(checkpoint)
    model = Decoder(spec, Runtime(torch.device("cpu"), torch.bfloat16))
    check_weights(model, files)
    load_weights(model, files)
    return model


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.replace("model.", "model.language_model."), lambda name: f"language_model.{name}"],
)
def test_a_prefix_and_stacks_change_no_weight(saved, folder, rename, caplog):
    edit_tensors(
        folder, lambda tensors: {rename(name): one for name, one in stacked_experts(tensors).items()}
    )
    torch.testing.assert_close(held_pieces(loaded(folder)), held_pieces(loaded(saved)), rtol=0, atol=0)
    assert not caplog.records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda stack: {"gate_up_proj": stack.mT.contiguous()},
            rf"a part of {EXPERTS}\.gate_up_proj .*\[32, 200\]",
        ),
        (lambda stack: {"gate_up_proj": stack[:4]}, rf"lacks the tensor {EXPERTS}\.4\.gate_proj"),
        (lambda stack: {"1.up_proj.weight": stack[0, :100].clone()}, rf"both {EXPERTS}\.1\.up_proj"),
    ],
)
def test_a_stack_that_does_not_fit_is_refused(folder, change, message):
    def spoil(tensors):
        tensors = stacked_experts(tensors)
        return tensors | {
            f"{EXPERTS}.{name}": one for name, one in change(tensors[f"{EXPERTS}.gate_up_proj"]).items()
        }

    edit_tensors(folder, spoil)
    with pytest.raises(StartupError, match=message):
        loaded(folder)


def test_fp8_blocks_that_span_the_gate_and_the_up_projection_are_refused(folder):
    edit_tensors(fp8 := quantise_checkpoint(folder), stacked_experts)
    with pytest.raises(StartupError, match=r"gate_proj\.weight_scale_inv"):
        loaded(fp8)


def test_a_norm_of_one_plus_its_weight_keeps_a_small_weight_in_bfloat16(folder):
    small = torch.full((64,), 2**-10, dtype=torch.bfloat16)
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": small})
    assert loaded(folder).norm.weight.tolist() == [1 + 2**-10] * 64


def test_a_wrapped_head_is_found_when_it_is_quantised():
    names = ["language_model.model.embed_tokens.weight", "language_model.lm_head.weight_packed"]
    assert ("lm_head", "language_model.lm_head") in wrapper_renames(names)
