"""Sinks, heads of 512, and the options of `rotate_and_cache` that only some families use."""

import math
from functools import partial

import pytest
import torch

from minisgl.attention.backend import AttentionShape, Rows
from minisgl.attention.torch_backend import TorchBackend
from minisgl_kernels.attention.decode import schedule_decode
from minisgl_kernels.attention.decode_tiling import num_kv_splits, split_tiling
from minisgl_kernels.attention.invariant import invariant_prefill_attention
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import kv_indices_of
from minisgl_kernels.card import Card
from minisgl_kernels.elementwise.rope import rotate_and_cache
from tests.kernels.test_attention import check, check_decode
from tests.kernels.twins import assert_close, ints, scattered_rows, twins

HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")


@pytest.mark.parametrize(
    ("kv_projections", "dim", "rotates", "scaled"),
    [(2, 24, False, False), (1, 24, True, True), (0, 24, True, True), (1, 512, True, False)],
)
def test_rotate_and_cache_against_plain_arithmetic(kv_projections, dim, rotates, scaled):
    qkv, norms = torch.randn(3, 6 + 2 * kv_projections, dim), torch.randn(2, dim)
    cos_sin, kv_indices, positions = torch.randn(3, 2, dim // 2), ints([3, 0, 2]), ints([7, 8, 30])
    scales = torch.rand(2, 2) + 0.5 if scaled else torch.ones(2, 2)

    def normed(x):
        return x / (x.square().mean(2, keepdim=True) + 1e-6).sqrt()

    def rotated(x):
        turned = torch.complex(*x.chunk(2, dim=2)) * torch.complex(*cos_sin.chunk(2, dim=1))
        return torch.cat([turned.real, turned.imag], dim=2) if rotates else x

    sharpening = torch.tensor([1, 1 + 0.3 * math.log(2), 1 + 0.3 * math.log(4)])[:, None, None]
    queries = rotated(normed(qkv[:, :6]) * norms[0]) * sharpening * scales[0, [0, 0, 0, 1, 1, 1], None]
    expected = torch.zeros(2, 4, 2, dim)
    if kv_projections:
        expected[0, kv_indices] = rotated(normed(qkv[:, 6:8]) * norms[1]) / scales[0, :, None]
        expected[1, kv_indices] = normed(qkv[:, -2:]) / scales[1, :, None]
    for rotate in twins(rotate_and_cache):
        caches = torch.zeros(2, 2, 2, 2, dim)
        actual = rotate(
            *(qkv.flatten(1), cos_sin if rotates else None, *caches, kv_indices),
            *(norms[0], norms[1] if kv_projections else None, 1e-6),
            scales=scales if scaled else None,
            kv_projections=kv_projections,
            value_norm=True,
            query_scaling=(positions, 0.3, 8),
        )
        assert_close(actual, queries)
        assert_close(caches.flatten(1, 2), expected)


@pytest.mark.parametrize("window", [None, 5])
def test_every_path_adds_the_sink_to_the_softmax(dtype, window):
    lengths, sinks = [70, 1, 9], torch.tensor([-30, 0.5, 2, 4, -1, 3], dtype=dtype)
    paged, num_pages = scattered_rows([1, 1, 1], lengths, 4)
    queries, caches = torch.randn(3, 6, 16, dtype=dtype), torch.randn(2, num_pages, 4, 2, 16, dtype=dtype)
    expected = torch.empty(3, 6, 16)
    for row, length in enumerate(lengths):
        seen = kv_indices_of(
            paged.page_table, paged.slots[row], torch.arange(length)[-(window or length) :], 4
        )
        k, v = caches.flatten(1, 2)[:, seen].float().repeat_interleave(3, dim=2)
        weights = (0.3 * (queries[row] * k).sum(2)).exp()
        expected[row] = (weights[..., None] * v).sum(0) / (weights.sum(0) + sinks.float().exp())[:, None]

    backend = TorchBackend(AttentionShape(6, 2, 16, 0.3, 3, dtype, queries.device, sinks=True))
    kernels = *twins(prefill_attention), *twins(invariant_prefill_attention)
    attends = [partial(kernel, rows=paged, window=window, scale=0.3) for kernel in kernels]
    for attend in [*attends, backend.plan_decode(Rows(paged, lengths, [0, 1, 2, 3], 4, window))]:
        attend(queries, *caches, actual := torch.empty_like(queries), sinks=sinks)
        assert_close(actual, expected)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_sink_counts_once_however_a_row_is_tiled_or_split(fp8):
    shape, options = (6, 2, 32, 16), {"sinks": torch.linspace(2, 7, 6, dtype=HALF), "fp8": fp8}
    check(HALF, [30, 2], [100, 2], *shape, None, **options)
    check_decode(HALF, [200, 65, 1], *shape, None, num_splits=4, groups=[(64, [0, 1])], **options)
    check_decode(HALF, [200, 3], *shape, 128, num_splits=3, **options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "fp8"),
    [
        (8, 2, 512, False),
        (16, 1, 512, True),
        pytest.param(16, 1, 512, False, marks=pytest.mark.slow),
        pytest.param(8, 2, 512, True, marks=pytest.mark.slow),
        pytest.param(5, 1, 320, False, marks=pytest.mark.slow),
    ],
)
def test_heads_of_more_than_256(heads, kv_heads, dim, fp8):
    shape = heads, kv_heads, dim, 16, None
    check(HALF, [9, 1], [45, 1], *shape, fp8=fp8)
    check_decode(HALF, [70, 65], *shape, num_splits=2, groups=[(64, [0, 1])], fp8=fp8)


@pytest.mark.parametrize(("window", "dim"), [(128, 64), (1024, 256)])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_full_window_leaves_no_split_idle_and_no_tile_partly_filled(window, dim, rows):
    splits = num_kv_splits(rows, 2, dim, 2, Card(132, True, True), window)
    schedule = schedule_decode(ints([5001] * rows), None, window, splits)
    assert schedule.first_rows.max() < rows and schedule.tile_starts[-1] * 64 == rows * window
    assert rows * window % (splits * split_tiling(2 * rows, dim, 2).keys) == 0


@on_a_gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "has_sinks"),
    [
        (64, 8, 64, None, True),
        (64, 8, 64, 128, True),
        (32, 16, 256, 1024, False),
        *((heads, 2, 512, None, False) for heads in (8, 16, 32)),
    ],
)
def test_the_shapes_of_gpt_oss_and_gemma_4_at_full_size(heads, kv_heads, dim, window, has_sinks, fp8):
    shape = heads, kv_heads, dim, 16, window
    options = {"fp8": fp8, "sinks": 3 * torch.randn(heads, dtype=HALF) + 5 if has_sinks else None}
    check(HALF, [2000, 300, 1], [2000, 9000, 77], *shape, **options)
    check_decode(HALF, [20_000], *shape, num_splits=33, **options)
    lengths, groups = torch.randint(1025, 1500, (100,)).tolist(), [] if window else [(1024, list(range(90)))]
    check_decode(HALF, lengths, *shape, num_splits=66, groups=groups, **options)
