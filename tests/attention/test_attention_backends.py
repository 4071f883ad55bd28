"""Choosing a backend, and our calls to flash-attn. The real libraries run in test_gpu.py."""

import dataclasses
import importlib.machinery
import itertools
import sys
import types
from unittest.mock import Mock

import pytest
import torch

from minisgl import LLM, StartupError
from minisgl.attention import flash_attn_backends, flashinfer_backend, long_prompts
from minisgl.attention.backend import AttentionShape, LatentShape, Rows
from minisgl.attention.selection import choose_mixer_backend
from minisgl.attention.torch_backend import TorchBackend
from minisgl.attention.triton_backend import TritonBackend
from minisgl.config import Config
from minisgl.core.plan import StepPlan
from minisgl_kernels.card import Card, describe
from minisgl_kernels.selection import choose_kernels
from tests.kernels.twins import assert_close, scattered_rows

# The meta device passes for a GPU, and allocates nothing.
SHAPE = AttentionShape(4, 2, 64, 0.2, 256, torch.bfloat16, torch.device("meta"))


def choose(name, shape=SHAPE, **flags):
    return choose_mixer_backend(Config("any", attention_backend=name, **flags), shape)


@pytest.fixture
def machine(monkeypatch):
    """`machine(9, flash_attn=...)` is a Hopper card with just those libraries."""

    def set_up(generation, **libraries):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        for name in ("flash_attn", "flash_attn_interface", "flashinfer"):
            if module := name in libraries and types.ModuleType(name):
                vars(module).update(
                    vars(libraries[name]), __spec__=importlib.machinery.ModuleSpec(name, None)
                )
            monkeypatch.setitem(sys.modules, name, module or None)

    return set_up


def attend_unpaged(q, k, v, softmax_scale, causal, window_size):
    """As flash-attn documents it: the mask is aligned at the bottom right."""
    assert causal
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    visible = (distance >= 0) & ((distance <= window_size[0]) | (window_size[0] < 0))
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, visible, scale=softmax_scale, enable_gqa=True
    )
    return attended.transpose(0, 1)


def attend_paged(queries, k_cache, v_cache, table, lengths, *mask):
    assert table.dtype == lengths.dtype == torch.int32
    return [
        attend_unpaged(q, k_cache[pages].flatten(0, 1)[:length], v_cache[pages].flatten(0, 1)[:length], *mask)
        for q, pages, length in zip(queries, table, lengths, strict=True)
    ]


def split_at(tensor, starts, longest):
    assert starts.dtype == torch.int32 and starts[0] == 0 and starts.diff().max() <= longest
    return tensor.split(starts.diff().tolist())


class Version3:
    def flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        *,
        cache_seqlens,
        page_table,
        cu_seqlens_q,
        max_seqlen_q,
        num_splits,
        softmax_scale,
        causal,
        window_size,
    ):
        assert num_splits == 1 or max_seqlen_q == 1
        rows = split_at(q, cu_seqlens_q, max_seqlen_q)
        return torch.cat(
            attend_paged(
                rows, k_cache, v_cache, page_table, cache_seqlens, softmax_scale, causal, window_size
            )
        )


class Version2:
    __version__ = "2.8.3.post2"

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, cache_seqlens, block_table, softmax_scale, causal, window_size
    ):
        assert k_cache.shape[1] % 256 == 0
        return torch.stack(
            attend_paged(q, k_cache, v_cache, block_table, cache_seqlens, softmax_scale, causal, window_size)
        )

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal, window_size
    ):
        cached = (split_at(tensor, cu_seqlens_k, max_seqlen_k) for tensor in (k, v))
        rows = zip(split_at(q, cu_seqlens_q, max_seqlen_q), *cached, strict=True)
        return torch.cat([attend_unpaged(*row, softmax_scale, causal, window_size) for row in rows])


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(
    ("generation", "name", "page_size"), [(9, "FlashAttention-3", 16), (8, "FlashAttention-2", 256)]
)
def test_a_mixed_step_against_stand_ins_for_flash_attn(
    machine, monkeypatch, generation, name, page_size, window
):
    machine(generation, flash_attn=Version2, flash_attn_interface=Version3)
    monkeypatch.setattr(flash_attn_backends, "_GATHERED_TOKENS", 400)
    chosen = choose("fa")
    assert name in chosen.decode.name and chosen.page_size == page_size

    torch.manual_seed(0)
    counts, lengths = [1, 1, 70, 1, 33, 9], [300, 1, 70, 130, 500, 9]
    paged, num_pages = scattered_rows(counts, lengths, page_size)
    starts = [0, *itertools.accumulate(counts)]

    def part(first, last):
        views = (paged.slots[first:last], paged.lengths[first:last], paged.starts[first : last + 1])
        return Rows(
            type(paged)(paged.page_table, *views),
            lengths[first:last],
            starts[first : last + 1],
            page_size,
            window,
        )

    tensors = torch.randn(sum(counts), 4, 64), *torch.randn(2, num_pages, page_size, 2, 64)
    actual, expected = torch.full((2, *tensors[0].shape), torch.nan)
    for backend, out in ((chosen.decode, actual), (TorchBackend(SHAPE), expected)):
        for attend in (backend.plan_decode(part(0, 2)), backend.plan_prefill(part(2, 6))):
            attend(*tensors, out)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["fa", "fi", "trtllm"])
def test_triton_takes_the_prompts_of_a_step_with_bidirectional_images(machine, monkeypatch, name):
    machine(10, flashinfer=types.SimpleNamespace())
    monkeypatch.setattr(flashinfer_backend, "require_flashinfer", Mock())
    monkeypatch.setattr(flashinfer_backend, "card_of", lambda _: Card(132, True, True))
    paged, lookahead = scattered_rows([4096], [4096], 16)[0], torch.zeros(4096)
    attend = choose(name).plan(Rows(paged, [4096], [0, 4096], 16, lookahead=lookahead), 0, 1)
    assert attend.func is SHAPE.kernels.prefill_attention and attend.keywords["lookahead"] is lookahead


def test_a_flash_attn_whose_decode_cannot_be_captured_does_only_prefill(machine, monkeypatch):
    monkeypatch.setattr(Version2, "__version__", "2.8.4")
    machine(8, flash_attn=Version2)
    chosen = choose("fa")
    assert (chosen.decode.name, chosen.page_size) == ("fa (FlashAttention-2's prefill, Triton's decode)", 16)


@pytest.mark.parametrize(
    ("version", "source"),
    [
        ("2.11.0+cu130", "flash-attn"),
        ("2.13.1", "flash-attn"),
        ("2.14.0+cu132", "git+"),
        ("2.14.0a0", "git+"),
    ],
)
def test_without_flash_attn_the_log_says_what_runs(machine, caplog, monkeypatch, version, source):
    machine(9)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert choose("fa").decode.name == "fa (PyTorch's prefill, Triton's decode)"
    assert f"pip install {source}" in caplog.text


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "sms", "tiles", "tile_rows"),
    [
        (64, 4, 128, 148, 74, 128),  # a prompt split over two blocks for each SM
        (32, 2, 128, 188, 188, 128),
        (32, 2, 256, 170, 170, 64),
        (128, 8, 128, 132, 511, 16),  # a graph of 256 decode rows
        (32, 1, 128, 16, 383, 64),
    ],
)
def test_flashinfers_workspace_holds_its_largest_plan(
    machine, monkeypatch, heads, kv_heads, head_dim, sms, tiles, tile_rows
):
    wrappers = dict.fromkeys(
        ("BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"), Mock()
    )
    machine(10, flashinfer=types.SimpleNamespace(**wrappers))
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    monkeypatch.setattr(flashinfer_backend, "card_of", lambda _: Card(sms, True, True), raising=False)
    shape = dataclasses.replace(SHAPE, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    outputs, log_sums = (4 * heads * tiles * tile_rows * size for size in (head_dim, 1))
    assert choose("fi", shape).decode.workspace.nbytes == outputs + log_sums


@pytest.mark.parametrize(("wanted", "taken"), [(None, 16), (1, 16), (20, 32), (64, 64), (256, 64)])
def test_trtllm_takes_a_page_size_that_it_can_read(machine, caplog, wanted, taken):
    machine(10, flashinfer=types.SimpleNamespace())
    assert choose("trtllm", page_size=wanted).page_size == taken
    assert (f"needs pages of {taken}" in caplog.text) == (wanted not in (None, taken))


@pytest.mark.parametrize(
    ("name", "generation", "changes", "message"),
    [
        ("fi", 9, {}, "fi needs FlashInfer .*pip install flashinfer-python"),
        ("triton,trtllm", 9, {}, "trtllm needs FlashInfer .*pip install flashinfer-python"),
        ("trtllm", 8, {}, "needs a Hopper or Blackwell GPU"),
        ("fa", 7, {}, "needs an Ampere GPU"),
        ("fa", 9, {"dtype": torch.float32}, "needs --dtype float16 or bfloat16, not float32"),
    ],
)
def test_refusals(machine, name, generation, changes, message):
    machine(generation)
    with pytest.raises(StartupError, match=message):
        choose(name, dataclasses.replace(SHAPE, **changes))


@pytest.mark.parametrize(
    ("name", "generation"), [("fa", 8), ("fa", 9), ("fi", 8), ("trtllm", 9), ("trtllm", 10)]
)
def test_each_library_takes_heads_of_256_and_refuses_what_it_cannot(machine, monkeypatch, name, generation):
    wrappers = dict.fromkeys(
        ("BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"), Mock()
    )
    flashinfer = types.SimpleNamespace(**wrappers)
    machine(generation, flash_attn=Version2, flash_attn_interface=Version3, flashinfer=flashinfer)
    monkeypatch.setattr(flashinfer_backend, "card_of", lambda _: Card(132, True, True))
    shape = dataclasses.replace(SHAPE, heads=24, kv_heads=4, head_dim=256)
    assert choose(name, shape).decode.name.startswith(name)
    with pytest.raises(StartupError, match=f"{name} can't read an FP8 cache"):
        choose(name, dataclasses.replace(shape, fp8_cache=True))


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("fi", {"head_dim": 80}, "their head size is 80, and it needs 64, 128 or 256"),
        *((name, {"head_dim": 512}, "their head size is 512") for name in ("fa", "fi", "trtllm")),
        *((name, {"sinks": True}, "they have attention sinks") for name in ("fa", "fi", "trtllm")),
    ],
)
def test_triton_runs_the_layers_that_a_library_cannot(machine, caplog, name, changes, reason):
    machine(9)
    assert choose(name, dataclasses.replace(SHAPE, **changes)).name == "triton,triton"
    assert f"--attention-backend {name} can't: {reason}" in caplog.text


@pytest.mark.parametrize(
    ("count", "length", "changes", "gathers"),
    [
        (4096, 4096, {}, True),
        (1000, 100_000, {}, True),
        (1000, 100_000, {"sinks": True, "head_dim": 64}, True),
        (2048, 2048, {}, False),
        (520, 100_000, {}, False),
        (1000, 100_000, {"kv_heads": 16, "head_dim": 64}, False),
        (1000, 140_000, {}, False),
        (4096, 4096, {"head_dim": 512}, False),
        (4096, 4096, {"dtype": torch.float32}, False),
    ],
)
def test_keys_are_gathered_where_it_pays_and_the_plan_has_room(monkeypatch, count, length, changes, gathers):
    monkeypatch.setattr(long_prompts, "card_of", lambda _: describe(132, 90, 227 * 1024))
    shape = dataclasses.replace(SHAPE, **{"heads": 32, "kv_heads": 8, "head_dim": 128} | changes)
    rows = Rows(scattered_rows([count], [length], 16)[0], [length], [0, count], 16)
    assert bool(long_prompts.LongPrompts.find(rows, shape)) == gathers
    assert not gathers or TritonBackend(shape).scratch_tokens(2**20) >= length
    for other in ({"window": 4096}, {"in_graph": True}, {"lookahead": torch.zeros(count)}):
        assert not long_prompts.LongPrompts.find(dataclasses.replace(rows, **other), shape)
    monkeypatch.setattr(long_prompts, "card_of", lambda _: describe(128, 89, 99 * 1024))
    assert not long_prompts.LongPrompts.find(rows, shape) and not TritonBackend(shape).scratch_tokens(length)


def test_a_chunk_on_a_long_prefix_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(long_prompts, "card_of", lambda _: describe(132, 90, 227 * 1024))
    backend = TritonBackend(dataclasses.replace(SHAPE, heads=32, kv_heads=8, head_dim=128))
    steps = [StepPlan([0, 1], [1, 1000], [100_000, length], num_decodes=1) for length in (9000, 100_000)]
    assert [backend.prefers_eager(step) for step in steps] == [False, True]


@pytest.mark.parametrize(("device", "own", "other"), [("meta", "triton", "fi"), ("cpu", "torch", "triton")])
def test_latent_attention_has_one_backend_on_each_device(device, own, other):
    shape = LatentShape(torch.device(device), choose_kernels())
    assert choose("auto", shape).name == choose(own, shape).name == f"{own},{own}"
    with pytest.raises(StartupError, match=f"{other} can't read this model's latent cache"):
        choose(f"auto,{other}", shape)


def test_backends_with_no_common_page_size_are_refused(machine):
    machine(10, flash_attn=Version2, flashinfer=types.SimpleNamespace())
    assert choose("fa,trtllm").page_size == 16
    with pytest.raises(StartupError, match="no page size that both"):
        choose("trtllm,fa")


@pytest.mark.parametrize("name", ["fa", "fi", "trtllm", "torch,triton"])
def test_a_cpu_refuses_the_gpu_backends(tiny_llama, name):
    with pytest.raises(StartupError, match="needs a CUDA GPU"):
        LLM(tiny_llama, device="cpu", attn=name)


def test_a_raised_page_size_keeps_the_capacity(tiny_llama, monkeypatch):
    monkeypatch.setattr(TorchBackend, "page_size_for", lambda *_, decoding: 32)
    with LLM(tiny_llama, attn="torch", page_size=4, num_pages=64) as llm:
        capacity = llm._engine.scheduler.capacity
    assert (capacity.page_size, capacity.num_pages) == (32, 8)
