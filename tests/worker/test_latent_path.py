"""Latent attention on the tuned path: in Triton's interpreter, and on a GPU at the real sizes of a head."""

import pytest
import torch

from minisgl.attention import dense_latent_backend, latent_backend
from minisgl.config import Config
from tests.deepseek_checkpoints import YARN, write_published
from tests.reference import errors_against_float32, random_prompts, run_and_record
from tests.worker.test_gpu import assert_agrees
from tests.worker.test_tuned_path import replayed  # noqa: F401 (a fixture)

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
REAL = {
    "vocab_size": 32003,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 32768,
}
LONG_YARN = {"rope_scaling": YARN | {"original_max_position_embeddings": 4096}}
FAMILIES = {
    "deepseek_v3": LONG_YARN,
    "deepseek_v32": LONG_YARN | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    "glm4_moe_lite": {
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        # All are chosen, or rounding would change the choice, and hide a fault in its noise.
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
    },
}


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the tests below run the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_padded_steps_equal_transformers(tmp_path, replayed, family, monkeypatch):  # noqa: F811
    build = latent_backend.LatentKernels.__init__

    def as_on_a_gpu(backend, *given):
        build(backend, *given)
        backend.works_in_graphs = backend.plans_on_device = True

    monkeypatch.setattr(latent_backend.LatentKernels, "__init__", as_on_a_gpu)
    monkeypatch.setattr(dense_latent_backend, "_WORTH_A_GRAPH", 90_000)
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 8}
    folder, prompts = write_published(tmp_path, family, **sizes), random_prompts([3, 100, 9])
    config = Config(str(folder), "float32", num_pages=256, max_running_requests=4, max_prefill_length=44)
    assert errors_against_float32(folder, prompts, *run_and_record(config, prompts, [6, 2, 2]))[0] < 1e-5
    assert any(
        size.tokens > sum(plan.counts) and plan.num_decodes and plan.prompt_tokens for size, plan in replayed
    )
    assert any(not size.prefills and plan.slots for size, plan in replayed)
    in_graphs = sum(len(plan.prompt_tokens) for _, plan in replayed)
    assert (in_graphs < 112) == (family == "deepseek_v3")  # a long chunk of dense attention runs eagerly


@needs_gpu
@pytest.mark.parametrize("graph", [16, 0])
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(tmp_path, family, graph):
    assert_agrees(write_published(tmp_path, family, **REAL | FAMILIES[family]), cuda_graph_max_bs=graph)


@needs_gpu
def test_a_prompt_of_several_slices_agrees_beside_a_decoding_row(tmp_path):
    folder, prompts = (
        write_published(tmp_path, "deepseek_v3", **REAL | LONG_YARN),
        random_prompts([9, 20_000]),
    )
    config = Config(str(folder), "bfloat16", num_pages=32768, max_running_requests=4)
    recorded = run_and_record(config, prompts, [40, 20])
    ours, theirs = errors_against_float32(folder, prompts, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs
