"""The GPU's path on a CPU: Triton's interpreter runs the kernels, on steps padded as for CUDA graphs."""

import dataclasses

import pytest
import torch

from minisgl.attention import long_prompts, selection
from minisgl.attention.triton_backend import TritonBackend
from minisgl.config import Config
from minisgl.layers.weight_format import FLOATS
from minisgl.scheduler import shared_prefixes
from minisgl.worker import graphs, model_runner, model_setup
from minisgl_kernels.selection import choose_kernels
from tests.checkpoints import MOE, write_checkpoint
from tests.reference import errors_against_float32, random_prompts, run_and_record

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the real thing"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # padding rows hold anything
]
TINY = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def replayed(monkeypatch):
    """The sizes of the graphs that ran, each with its plan."""
    pytest.importorskip("triton")
    place, sizes_for, load, steps = model_setup.choose_runtime, graphs.graph_sizes, graphs.StepGraph.load, []
    tuned = {"kernels": choose_kernels(triton=True, fused_moe=True), "linear_floats": FLOATS}
    monkeypatch.setattr(selection, "_make_backend", lambda _, shape, does_prefill: TritonBackend(shape))
    monkeypatch.setattr(
        model_setup, "choose_runtime", lambda *given: dataclasses.replace(place(*given), **tuned)
    )
    monkeypatch.setattr(model_runner, "graph_sizes", lambda capacity, _, mixed: sizes_for(capacity, 4, mixed))
    monkeypatch.setattr(graphs, "_Capturer", lambda: lambda launch: launch)
    monkeypatch.setattr(
        graphs.StepGraph, "load", lambda graph, plan: steps.append((graph.size, plan)) or load(graph, plan)
    )
    monkeypatch.setattr(shared_prefixes, "MIN_TOKENS", 64)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_TOKENS", 64)
    return steps


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2", TINY | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3_moe", MOE | TINY | {"num_experts": 4, "num_experts_per_tok": 2}),
        pytest.param(
            "qwen3_5_moe", {"num_attention_heads": 2, "num_key_value_heads": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_padded_steps_equal_transformers(tmp_path, replayed, family, sizes):
    folder, prompts = write_checkpoint(tmp_path, family, **sizes), random_prompts([3, 70, 9, 67], shared=64)
    config = Config(str(folder), "float32", num_pages=256, max_running_requests=4, max_prefill_length=40)
    assert errors_against_float32(folder, prompts, *run_and_record(config, prompts, [8, 3, 2, 2]))[0] < 1e-5
    assert any(
        size.tokens > sum(plan.counts) and plan.num_decodes and plan.prompt_tokens for size, plan in replayed
    )
    assert any(size.shares_prefixes and plan.shared_prefixes for size, plan in replayed)
    assert any(not size.prefills and plan.slots for size, plan in replayed)


def test_long_prompts_are_split_between_two_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_make_backend", lambda _, shape, does_prefill: TritonBackend(shape))
    asked = []
    monkeypatch.setattr(
        long_prompts, "is_long", lambda count, length, _: not asked.append((count, length)) and count >= 16
    )
    folder, prompts = write_checkpoint(tmp_path), random_prompts([5, 40, 9, 32, 70, 16])
    config = Config(str(folder), "float32", num_pages=512, max_running_requests=8, max_prefill_length=120)
    assert errors_against_float32(folder, prompts, *run_and_record(config, prompts, [1] * 6))[0] < 1e-5
    assert any(16 <= count < length for count, length in asked)
