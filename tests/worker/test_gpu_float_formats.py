"""NVFP4, MXFP4 and FP8 by channel on a GPU, against their dequantised twins."""

import math
import shutil

import pytest
import safetensors.torch
import torch

from minisgl.config import Config
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.float_packers import PROJECTIONS, compressed, modelopt_mixed
from tests.reference import errors_against_float32, reference_logits, reference_model
from tests.worker.test_gpu import HYBRID_SIZES, PROMPTS, SIZES, assert_agrees, record

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TWO_LAYERS = SIZES | {"num_hidden_layers": 2}
# All experts are chosen, or rounding would change the choice, and hide a fault in its noise.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
AND_THE_HEAD = f"{PROJECTIONS}|lm_head"


def write_moe(folder):
    return write_checkpoint(folder, "qwen3_moe", **TWO_LAYERS, **EXPERTS, mlp_only_layers=[1])


def assert_rounding_inputs_loses_little(folder, twin, unrounded):
    """Rounding inputs to FP8 costs about as much as rounding the weights did, which `unrounded` has not."""
    sizes = {"num_pages": 16384, "max_running_requests": 16, "max_prefill_length": 1024}
    outputs, logits = record(Config(str(folder), "bfloat16", **sizes))
    ours, theirs = errors_against_float32(twin, PROMPTS, outputs, logits, torch.bfloat16)
    model = reference_model(unrounded)
    exact = [reference_logits(model, *pair) for pair in zip(PROMPTS, outputs, strict=True)]
    rounding = errors_against_float32(twin, PROMPTS, outputs, exact)[0]
    print(f"Our error {ours:.5f}, transformers' {theirs:.5f}, that of rounding the weights {rounding:.5f}")
    assert ours <= math.hypot(1.5 * rounding, 2 * theirs)


def test_nvfp4_agrees_on_two_ranks_with_uneven_shards_of_a_packed_head(tmp_path):
    twin = write_checkpoint(tmp_path / "dense", "qwen3", **TWO_LAYERS)
    assert_agrees(compressed(twin, NVFP4=AND_THE_HEAD), twin=twin, tensor_parallel_size=2, gpu_ids="0,0")


def test_mxfp4_experts_agree(tmp_path):
    twin = write_moe(tmp_path / "moe")
    assert_agrees(compressed(twin, "MXFP4A16"), twin=twin)


def test_fp8_by_channel_agrees_in_experts_dense_layers_and_the_head(tmp_path):
    twin = shutil.copytree(original := write_moe(tmp_path / "moe"), tmp_path / "twin")
    folder = compressed(twin, FP8_DYNAMIC=AND_THE_HEAD)
    assert_rounding_inputs_loses_little(folder, twin, original)


def test_a_hybrid_in_fp8_and_nvfp4_agrees(tmp_path):
    sizes = HYBRID_SIZES | EXPERTS | {"shared_expert_intermediate_size": 384}
    twin = write_checkpoint(tmp_path / "twin", "qwen3_5_moe", **sizes)
    original = safetensors.torch.load((twin / "model.safetensors").read_bytes())
    folder = modelopt_mixed(twin)
    mixers = {name: weight for name, weight in original.items() if "_attn." in name}
    edit_tensors(unrounded := shutil.copytree(twin, tmp_path / "unrounded"), lambda floats: floats | mixers)
    assert_rounding_inputs_loses_little(folder, twin, unrounded)
