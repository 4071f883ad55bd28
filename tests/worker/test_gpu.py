"""The tuned path, at the head size and in the dtype that real models have."""

import shutil
import weakref

import pytest
import torch

from benchmarks.features.determinism import count_results
from minisgl import LLM, SamplingParams
from minisgl.config import Config
from minisgl.core import RequestError
from tests.checkpoints import GLM, HYBRID, MINIMAX, write_checkpoint
from tests.quantising import quantise_checkpoint
from tests.ranks import check_collectives, on_ranks
from tests.reference import (
    errors_against_float32,
    random_prompts,
    reference_logits,
    reference_model,
    run_and_record,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SIZES = {
    "vocab_size": 32003,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
# Requests end one by one, so the steps pass through graphs of several sizes, padded and full, down to
# 3, 2 and 1 rows.
PROMPTS = random_prompts([3000, 700, 1, 530, 65, 900, 17, 256, 130, 513, 40], vocab=32003, shared=512)
LONG = random_prompts([4500], vocab=999)[0]
COUNTS = [6 + 3 * i for i in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", **SIZES)


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    sizes = {
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
        "mlp_only_layers": [1],
    }
    return write_checkpoint(
        tmp_path_factory.mktemp("moe"), "qwen3_moe", **SIZES, **sizes, norm_topk_prob=True
    )


def mapped_bytes(llm):
    """The weights and the cache, which PyTorch's allocator doesn't count."""
    memories = llm._engine.executor.runner.memory.values()
    return sum(size for one in memories for _, size in one._range._mappings)


def record(config, group=None):
    return run_and_record(config, PROMPTS, COUNTS, group)


def check_collectives_and_record(config, group):
    assert check_collectives(config, "cuda", group)
    return record(config, group)


def assert_agrees(folder, dtype="bfloat16", twin=None, **flags):
    small = {"num_pages": 16384, "max_running_requests": 16, "max_prefill_length": 1024}
    config = Config(str(folder), dtype, **small | flags)
    recorded, *others = on_ranks(config, check_collectives_and_record) if config.gpu_ids else [record(config)]
    for other in others:
        torch.testing.assert_close(other, recorded, rtol=0, atol=0)
    ours, theirs = errors_against_float32(twin or folder, PROMPTS, *recorded, getattr(torch, dtype))
    print(f"{dtype} {flags}: our error {ours:.5f}, transformers' {theirs:.5f}")
    assert ours <= 2 * theirs


@pytest.mark.parametrize("graph", [16, 0])
@pytest.mark.parametrize("no_overlap", ["0", "1"])
def test_agrees_with_transformers(folder, graph, no_overlap, monkeypatch):
    monkeypatch.setenv("MINISGL_DISABLE_OVERLAP_SCHEDULING", no_overlap)
    assert_agrees(folder, cuda_graph_max_bs=graph)


@pytest.mark.parametrize("graph", [16, 0])
def test_a_long_prompt_and_rows_that_share_it_agree(folder, graph):
    prompts = [LONG[: 4300 + i] + [i] * 9 for i in range(6)] + [PROMPTS[1]]
    config = Config(
        str(folder), "bfloat16", num_pages=16384, max_running_requests=16, cuda_graph_max_bs=graph
    )
    recorded = run_and_record(config, prompts, COUNTS[:7])
    ours, theirs = errors_against_float32(folder, prompts, *recorded, torch.bfloat16)
    assert ours <= 2 * theirs


def test_agrees_in_float16(folder):
    assert_agrees(folder, "float16")


@pytest.mark.parametrize("backend", ["triton", "torch", "fa", "fi", "trtllm", "fa,fi"])
def test_each_attention_backend_agrees_under_graphs_prefix_hits_and_mixed_steps(folder, backend):
    if "fi" in backend or backend == "trtllm":
        pytest.importorskip("flashinfer")
    assert_agrees(folder, attention_backend=backend)


@pytest.mark.parametrize("full_layers", [0, 1, 2])
@pytest.mark.parametrize("backend", ["triton", "fa", "fi", "trtllm"])
def test_sliding_windows_agree(tmp_path, backend, full_layers):
    """With the smaller pool, the longest prompt fits only because window layers give their pages back."""
    if backend in ("fi", "trtllm"):
        pytest.importorskip("flashinfer")
    windows = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": full_layers}
    folder = write_checkpoint(tmp_path, "qwen2", **SIZES, **windows)
    assert_agrees(folder, attention_backend=backend, num_pages=16384 if full_layers == 2 else 2048)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_experts_agree(moe_folder, backend):
    assert_agrees(moe_folder, moe_backend=backend)


@pytest.mark.parametrize(
    ("model", "disable_pynccl"), [("folder", False), ("folder", True), ("moe_folder", False)]
)
def test_two_ranks_on_one_card_agree(request, model, disable_pynccl):
    folder = request.getfixturevalue(model)
    assert_agrees(folder, tensor_parallel_size=2, gpu_ids="0,0", disable_pynccl=disable_pynccl)


LARGE_FAMILIES = {
    "minimax_m2": SIZES
    | MINIMAX
    | {"num_local_experts": 16, "intermediate_size": 384, "num_key_value_heads": 1},
    "glm_moe_dsa": SIZES
    | GLM
    | {"num_key_value_heads": 16, "n_routed_experts": 16, "moe_intermediate_size": 384, "index_topk": 512}
    | {"q_lora_rank": 512, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64}
    | {"v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128},
}


@pytest.mark.parametrize(
    "ranks", [{}, {"tensor_parallel_size": 2, "gpu_ids": "0,0"}], ids=["one rank", "two"]
)
@pytest.mark.parametrize(("family", "method"), [("minimax_m2", "fp8"), ("glm_moe_dsa", "w4afp8")])
def test_large_families_with_quantised_experts_agree(tmp_path, family, method, ranks):
    twin = write_checkpoint(tmp_path / family, family, **LARGE_FAMILIES[family])
    skip = ["self_attn", "shared_experts", "layers.0.mlp.down", "layers.0.mlp.gate_", "layers.0.mlp.up"]
    assert_agrees(quantise_checkpoint(twin, method, skip=skip), twin=twin, **ranks)


HYBRID_SIZES = (
    SIZES
    | HYBRID
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
)


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5", **HYBRID_SIZES)


@pytest.mark.parametrize(
    "flags", [{}, {"tensor_parallel_size": 2, "gpu_ids": "0,0"}], ids=["one rank", "two"]
)
def test_a_hybrid_agrees(hybrid_folder, flags):
    assert_agrees(hybrid_folder, **flags)


def test_a_hybrid_agrees_after_a_cache_hit_and_stays_within_the_memory_plan(hybrid_folder):
    greedy = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=0)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    with LLM(hybrid_folder, "bfloat16", num_pages=65536, max_running_requests=16) as llm:
        plan, mapped = llm._engine.executor.memory, mapped_bytes(llm)
        llm.generate([LONG[i:] for i in range(1, 4)] + PROMPTS, greedy)
        prompt = LONG + llm.generate(LONG, greedy)[0]["token_ids"] + [7] * 9
        (output,) = llm.generate(prompt, greedy)
    assert torch.cuda.max_memory_reserved() - before + mapped <= sum(plan.parts.values())
    assert output["cached_tokens"] > len(LONG) - 64
    logits = reference_logits(reference_model(hybrid_folder), prompt, output["token_ids"])
    expected = logits.log_softmax(1)[range(20), output["token_ids"]]
    assert (torch.tensor([one["logprob"] for one in output["logprobs"]]) - expected).abs().mean() < 0.05


def test_an_fp8_hybrid_with_experts_loses_about_as_much_as_rounding_the_weights_did(tmp_path):
    """All experts are chosen, or rounding would change the choice, and hide a fault in its noise."""
    experts = {"num_experts": 4, "num_experts_per_tok": 4}
    widths = {"moe_intermediate_size": 384, "shared_expert_intermediate_size": 384}
    folder = write_checkpoint(tmp_path / "model", "qwen3_5_moe", **HYBRID_SIZES, **experts, **widths)
    assert_fp8_loses_little(folder, tmp_path, "auto")


@pytest.fixture
def glm_folder(tmp_path):
    """All keys and experts are chosen, or rounding would change the choice, and hide a fault in its noise."""
    sizes = LARGE_FAMILIES["glm_moe_dsa"] | {
        "index_topk": 4096,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
    }
    return write_checkpoint(tmp_path / "glm", "glm_moe_dsa", **sizes)


@pytest.mark.parametrize(("model", "cache"), [("folder", "auto"), ("folder", "fp8"), ("glm_folder", "fp8")])
def test_fp8_arithmetic_loses_about_as_much_as_rounding_the_weights_did(request, tmp_path, model, cache):
    assert_fp8_loses_little(request.getfixturevalue(model), tmp_path, cache)


def assert_fp8_loses_little(folder, tmp_path, cache):
    quantised = quantise_checkpoint(twin := shutil.copytree(folder, tmp_path / "twin"))
    sizes = {"num_pages": 16384, "max_running_requests": 16, "max_prefill_length": 1024}
    outputs, logits = record(Config(str(quantised), "bfloat16", kv_cache_dtype=cache, **sizes))
    original = reference_model(folder)
    unrounded = [reference_logits(original, *pair) for pair in zip(PROMPTS, outputs, strict=True)]
    ours, rounding = (
        errors_against_float32(twin, PROMPTS, outputs, found)[0] for found in (logits, unrounded)
    )
    print(f"FP8 with the cache {cache}: our error {ours:.5f}, that of rounding the weights {rounding:.5f}")
    assert ours <= 1.5 * rounding


@pytest.mark.parametrize("model", ["folder", "moe_folder", "hybrid_folder"])
def test_the_deterministic_mode_agrees_and_gives_one_result_amid_traffic(request, model):
    assert_agrees(folder := request.getfixturevalue(model), deterministic=True)
    with LLM(folder, "bfloat16", num_pages=16384, max_running_requests=64, deterministic=True) as llm:
        assert count_results(llm, 40)["different_logprobs"] == 1


@pytest.mark.parametrize(("graph", "chunk"), [(16, 8192), (16, 2000), (0, 8192)])
def test_a_step_neither_waits_for_the_device_nor_compiles(folder, graph, chunk, monkeypatch):
    import triton

    elaborate = SamplingParams(
        1.0, 20, 0.9, max_tokens=9, min_tokens=4, frequency_penalty=1, logit_bias={3: 1}, logprobs=3
    )
    with LLM(
        folder, "bfloat16", num_pages=16384, max_running_requests=16, graph=graph, max_prefill_length=chunk
    ) as llm:
        worker, compiled = llm._engine.executor, []
        submit = worker.submit

        def strict_submit(plan):
            torch.cuda.set_sync_debug_mode("error")
            try:
                submit(plan)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        worker.submit = strict_submit
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for params in (SamplingParams(max_tokens=9, ignore_eos=True), elaborate):
            assert all(len(output["token_ids"]) >= 4 for output in llm.generate([LONG, *PROMPTS], params))
    assert not compiled


def test_the_largest_step_stays_within_the_memory_plan_and_closing_frees_it(folder):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    with LLM(folder, "bfloat16", num_pages=65536) as llm:
        plan, mapped = llm._engine.executor.memory, mapped_bytes(llm)
        ranges = [weakref.ref(one._range) for one in llm._engine.executor.runner.memory.values()]
        llm.generate(PROMPTS * 30, SamplingParams(1.0, top_p=0.9, max_tokens=20))
    assert torch.cuda.max_memory_reserved() - before + mapped <= sum(plan.parts.values())
    assert torch.cuda.memory_reserved() - before < plan.parts["weights"] and not any(one() for one in ranges)


@pytest.mark.parametrize("backend", ["triton", "fa", "fi", "trtllm"])
def test_nan_in_a_freed_page_does_not_reach_its_next_owner(folder, backend):
    if backend in ("fi", "trtllm"):
        pytest.importorskip("flashinfer")
    flags = {"num_pages": 256, "max_running_requests": 4, "graph": 4, "attention_backend": backend}
    params = SamplingParams(max_tokens=5, ignore_eos=True)
    with LLM(folder, "bfloat16", **flags) as llm:
        (expected,) = llm.generate([5] * 3, params)
        with torch.inference_mode():
            llm._engine.executor.runner.model.embedding.weight[7] = torch.nan
        assert "NaN" in llm.generate([7] * 250, params)[0]["error"]
        assert llm.generate([5] * 3, params) == [expected]


@pytest.mark.parametrize("model", ["folder", "hybrid_folder"])
def test_sleep_unmaps_the_weights_and_the_cache_and_the_graphs_survive_it(request, model, monkeypatch):
    params = SamplingParams(max_tokens=9, ignore_eos=True, logprobs=2)
    with LLM(request.getfixturevalue(model), "bfloat16", num_pages=16384, max_running_requests=16) as llm:
        expected, parts = llm.generate(PROMPTS[1], params), llm._engine.executor.memory.parts
        assert mapped_bytes(llm) >= 0.99 * (parts["weights"] + parts["KV"] + parts.get("states", 0))
        for _ in range(2):
            llm.sleep()
            assert mapped_bytes(llm) == 0
            with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"asleep: .* are free"):
                patch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
                llm.wake_up()
            llm.wake_up()
            assert llm.generate(PROMPTS[1], params) == expected
