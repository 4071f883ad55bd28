"""4-bit integers on a GPU, against their dequantised twins. All cases share one set of widths."""

import dataclasses

import pytest
import torch

from benchmarks.features.determinism import count_results
from minisgl import LLM
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.loader import load_weights
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.layers.weights import weight_bytes
from minisgl.models.decoder import Decoder
from minisgl.worker.runtime import choose_runtime
from tests.checkpoints import write_checkpoint
from tests.int4_packing import pack_checkpoint
from tests.worker.test_gpu import SIZES, assert_agrees

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TWO_LAYERS = SIZES | {"num_hidden_layers": 2}
# Two ranks cut the experts' groups of 128 in half.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "mlp_only_layers": [1]}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    root = tmp_path_factory.mktemp("w4a16")
    twin = write_checkpoint(root / "moe", "qwen3_moe", **TWO_LAYERS, **EXPERTS, norm_topk_prob=True)
    return {"folder": pack_checkpoint(twin, "compressed-tensors", 128, False), "twin": twin}


def test_awq_agrees(tmp_path):
    twin = write_checkpoint(tmp_path / "dense", "qwen3", **TWO_LAYERS)
    assert_agrees(pack_checkpoint(twin, "awq", 128, False), twin=twin)


def test_experts_agree(moe):
    assert_agrees(**moe)


def test_two_ranks_that_cut_groups_agree(moe):
    assert_agrees(**moe, tensor_parallel_size=2, gpu_ids="0,0")


def test_the_deterministic_mode_agrees_and_gives_one_result_amid_traffic(moe):
    assert_agrees(**moe, deterministic=True)
    with LLM(moe["folder"], "bfloat16", num_pages=16384, max_running_requests=64, deterministic=True) as llm:
        assert count_results(llm, 40)["different_logprobs"] == 1


def test_loading_takes_little_more_than_the_planned_weights(moe):
    config = Config(str(moe["folder"]), "bfloat16")
    files = WeightFiles(checkpoint := open_checkpoint(config))
    runtime = choose_runtime(config, checkpoint.spec, Group(), files)
    planned = weight_bytes(
        Decoder(checkpoint.spec, dataclasses.replace(runtime, device=torch.device("meta")))
    )
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    load_weights(Decoder(checkpoint.spec, runtime), files)
    assert planned <= torch.cuda.max_memory_allocated() - before <= planned + 2**27
