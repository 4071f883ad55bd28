"""Gemma on a GPU, with the head sizes of the published models."""

import pytest
import torch

from tests.models.gemma_files import SETTINGS, write_gemma
from tests.worker.test_gpu import (  # noqa: F401 (these tests run here too, on this file's `folder`)
    SIZES,
    assert_agrees,
    test_a_long_prompt_and_rows_that_share_it_agree,
    test_a_step_neither_waits_for_the_device_nor_compiles,
    test_each_attention_backend_agrees_under_graphs_prefix_hits_and_mixed_steps,
    test_the_largest_step_stays_within_the_memory_plan_and_closing_frees_it,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

_COMMON = {key: SIZES[key] for key in ("vocab_size", "intermediate_size", "max_position_embeddings")}
_COMMON |= {"hidden_size": 1408, "num_attention_heads": 8, "head_dim": 256, "sliding_window": 512}
_GEMMA4 = _COMMON | {"global_head_dim": 512, "final_logit_softcapping": 30.0}
REAL = {
    "gemma3": _COMMON | {"query_pre_attn_scalar": 256},
    "dense": _GEMMA4 | {"num_key_value_heads": 4},  # a full layer has half a sliding one's KV, as published
    "moe": _GEMMA4 | {"num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704},
    "e2b": _GEMMA4 | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": SIZES["vocab_size"]},
}


@pytest.fixture(scope="module", params=SETTINGS)
def folder(request, tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp(request.param), request.param, **REAL[request.param])


@pytest.mark.parametrize(
    "flags",
    [{}, {"cuda_graph_max_bs": 0}, {"deterministic": True}, {"tensor_parallel_size": 2, "gpu_ids": "0,0"}],
    ids=["graphs", "eager", "deterministic", "two ranks"],
)
def test_agrees_with_transformers(folder, flags):
    assert_agrees(folder, **flags)
