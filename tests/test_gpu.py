"""The tuned path, at the head size and in the dtype that real models have."""

import pytest
import torch

from minisgl import LLM, SamplingParams
from minisgl.config import Config
from tests.checkpoints import write_checkpoint
from tests.reference import errors_against_float32, random_prompts, run_and_record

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
# Requests end one by one, so the steps pass through graphs of several sizes, padded and full.
PROMPTS = random_prompts([3000, 700, 1, 530, 65, 900, 17, 256, 130, 513, 40], vocab=32003, shared=512)
COUNTS = [6 + 3 * i for i in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", **SIZES)


def assert_agrees(folder, dtype="bfloat16", **flags):
    config = Config(
        str(folder), dtype, num_pages=16384, max_running_requests=16, max_prefill_length=1024, **flags
    )
    recorded = run_and_record(config, PROMPTS, COUNTS)
    ours, theirs = errors_against_float32(folder, PROMPTS, *recorded, getattr(torch, dtype))
    print(f"{dtype} {flags}: our error {ours:.5f}, transformers' {theirs:.5f}")
    assert ours <= 2 * theirs


@pytest.mark.parametrize("graph", [16, 0])
@pytest.mark.parametrize("no_overlap", ["0", "1"])
def test_agrees_with_transformers(folder, graph, no_overlap, monkeypatch):
    monkeypatch.setenv("MINISGL_DISABLE_OVERLAP_SCHEDULING", no_overlap)
    assert_agrees(folder, cuda_graph_max_bs=graph)


def test_agrees_in_float16(folder):
    assert_agrees(folder, "float16")


def test_agrees_with_torch_attention(folder):
    assert_agrees(folder, attention_backend="torch")


@pytest.mark.parametrize("graph", [16, 0])
def test_a_step_neither_waits_for_the_device_nor_compiles(folder, graph, monkeypatch):
    import triton

    elaborate = SamplingParams(
        1.0, 20, 0.9, max_tokens=9, min_tokens=4, frequency_penalty=1, logit_bias={3: 1}
    )
    with LLM(folder, "bfloat16", num_pages=16384, max_running_requests=16, graph=graph) as llm:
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
        for params in (elaborate, SamplingParams(max_tokens=9, ignore_eos=True)):
            assert all(len(output["token_ids"]) >= 4 for output in llm.generate(PROMPTS, params))
    assert not compiled


def test_the_largest_step_stays_within_the_memory_plan_and_closing_frees_it(folder):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    with LLM(folder, "bfloat16", num_pages=65536) as llm:
        plan = llm._engine.executor.memory
        llm.generate(PROMPTS * 30, SamplingParams(1.0, top_p=0.9, max_tokens=20))
    assert torch.cuda.max_memory_reserved() - before <= plan.weight_bytes + plan.kv_bytes + plan.buffer_bytes
    assert torch.cuda.memory_reserved() - before < plan.weight_bytes
