"""Attention in which an image's tokens see all of their image, in every kernel and backend."""

import itertools
from functools import partial

import pytest
import torch

from minisgl.attention.backend import AttentionShape, Rows
from minisgl.attention.selection import choose_backends
from minisgl.config import Config
from minisgl_kernels.attention import prefill
from minisgl_kernels.attention.invariant import invariant_prefill_attention
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import kv_indices_of
from minisgl_kernels.gemm.quantised import FP8
from minisgl_kernels.selection import choose_kernels, triton_twin
from tests.kernels.conftest import seeded_on_the_best_device  # noqa: F401
from tests.kernels.twins import assert_close, ints, scattered_rows, twins

HAS_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if HAS_GPU else torch.float16
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# Each row's new tokens, its length and its images: a decode, two images that touch, text, and only an image.
ROWS = [(1, 9, []), (44, 84, [range(42, 50), range(50, 80)]), (3, 3, []), (5, 7, [range(2, 7)])]
PAGE_SIZE, SCALE = 16, 0.1


class Step:
    """Random queries and KV for some rows, and their attention under a mask that is written out in full."""

    def __init__(self, rows, window, dtype, heads=2, kv_heads=1, dim=16, cache_dtype=None):
        counts, lengths, _ = zip(*rows, strict=True)
        paged, num_pages = scattered_rows(counts, lengths, PAGE_SIZE)
        starts = [0, *itertools.accumulate(counts)]
        self.queries = 2 * torch.randn(starts[-1], heads, dim, dtype=dtype)
        # What no query may read is NaN, which shows even where its weight is zero.
        caches = torch.full((2, num_pages * PAGE_SIZE, kv_heads, dim), torch.nan, dtype=dtype)
        expected, lookahead = [], []
        for (count, length, images), slot, queries in zip(
            rows, paged.slots, self.queries.split(counts), strict=True
        ):
            positions, image_of, ahead = torch.arange(length), -torch.arange(length) - 1, [0] * length
            for number, image in enumerate(images):
                image_of[image.start : image.stop] = number
                ahead[image.start : image.stop] = reversed(range(len(image)))
            visible = (positions <= positions[:, None]) | (image_of == image_of[:, None])
            visible = (visible & (positions > positions[:, None] - (window or length)))[-count:]
            kv = torch.randn(2, length, kv_heads, dim, dtype=dtype).to(cache_dtype or dtype).to(dtype)
            read = visible.any(0)
            caches[:, kv_indices_of(paged.page_table, slot, positions[read], PAGE_SIZE)] = kv[:, read]
            k, v = kv.float().repeat_interleave(heads // kv_heads, dim=2)
            scores = SCALE * torch.einsum("qhd,khd->hqk", queries.float(), k)
            expected.append(torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(2), v))
            lookahead += ahead[-count:]
        self.caches = caches.to(cache_dtype or dtype).unflatten(1, (num_pages, PAGE_SIZE))
        self.rows = Rows(paged, list(lengths), starts, PAGE_SIZE, window, lookahead=ints(lookahead))
        self.expected = torch.cat(expected)

    def output_of(self, attend):
        attend(self.queries, *self.caches, out := torch.full_like(self.queries, torch.nan))
        return out

    def planned(self, kernel):
        rows = self.rows
        return partial(kernel, rows=rows.paged, window=rows.window, scale=SCALE, lookahead=rows.lookahead)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("kernel", [prefill_attention, invariant_prefill_attention])
def test_an_image_sees_all_of_itself_ahead_and_only_the_window_behind(monkeypatch, kernel, window):
    monkeypatch.setattr(prefill, "_QUERY_BLOCK", 16)
    step = Step(ROWS, window, torch.float32)
    for twin in twins(kernel):
        assert_close(step.output_of(step.planned(twin)), step.expected)


@pytest.mark.parametrize(
    ("backend", "deterministic"),
    [
        ("torch", False),
        ("auto", True),
        *(pytest.param(name, False, marks=on_a_gpu) for name in ("auto", "fa")),
    ],
)
def test_backends_take_images_beside_a_decode(backend, deterministic):
    dtype = HALF if HAS_GPU else torch.float32
    step, kernels = Step(ROWS, None, dtype, dim=64), choose_kernels(triton=HAS_GPU, invariant=deterministic)
    shape = AttentionShape(2, 1, 64, SCALE, 4, dtype, step.queries.device, kernels=kernels)
    pair = choose_backends(Config("any", attention_backend=backend, deterministic=deterministic), shape)
    assert_close(step.output_of(pair.plan(step.rows, 1, 3)), step.expected)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "cache_dtype"), [(256, None), (256, FP8), (128, None)])
def test_gemmas_heads_in_half_precision(dim, cache_dtype):
    step = Step([*ROWS, (150, 170, [range(25, 165)])], 40, HALF, 4, 2, dim, cache_dtype)
    assert_close(step.output_of(step.planned(triton_twin(prefill_attention))), step.expected)


@on_a_gpu
@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 4, 256), (32, 16, 128), (32, 16, 256)])
def test_gemmas_shapes_at_full_size(heads, kv_heads, dim, window, cache_dtype):
    """The first row is long enough to be gathered, for a kernel whose mask is causal."""
    rows = [(3100, 3100, [range(5, 261), range(1500, 2620)]), (300, 5000, [range(4710, 4990)]), (2, 77, [])]
    step = Step(rows, window, HALF, heads, kv_heads, dim, cache_dtype)
    kernels = choose_kernels(triton=True)
    shape = AttentionShape(
        heads, kv_heads, dim, SCALE, 4, HALF, step.queries.device, bool(cache_dtype), kernels
    )
    pair = choose_backends(Config("any"), shape)
    assert_close(step.output_of(pair.plan(step.rows, 0, 3)), step.expected)


@on_a_gpu
@pytest.mark.parametrize("window", [None, 1024])
def test_another_rows_image_changes_no_bit_of_an_invariant_row(window):
    step = Step([(300, 2000, []), (300, 300, [range(5, 261)])], window, HALF, 8, 4, 256)
    attend = step.planned(triton_twin(invariant_prefill_attention))
    assert torch.equal(step.output_of(attend)[:300], step.output_of(partial(attend, lookahead=None))[:300])
