import pytest
import torch

from minisgl_kernels.attention.rows import gather_inputs
from minisgl_kernels.elementwise.activation import SILU, activate_and_multiply
from minisgl_kernels.elementwise.gate import multiply_by_sigmoid
from minisgl_kernels.elementwise.norm import rms_norm
from minisgl_kernels.elementwise.rope import mean_squares, rope_table, rotate_and_cache
from minisgl_kernels.gemm.quantised import FP8
from tests.kernels.twins import assert_close, scattered_rows, twins


@pytest.mark.parametrize("width", [24, 576, 5120])
def test_rms_norm(dtype, width):
    hidden, weight = torch.randn(5, width, dtype=dtype), torch.randn(width, dtype=dtype)
    expected, actual = (norm(hidden, weight, 1e-5) for norm in twins(rms_norm))
    assert_close(actual, expected)


@pytest.mark.parametrize("width", [40, 3000])
def test_silu_and_multiply(dtype, width):
    gate_up = 4 * torch.randn(3, 2 * width, dtype=dtype)
    expected, actual = (activate(gate_up, SILU) for activate in twins(activate_and_multiply))
    assert_close(actual, expected)


def test_rope_table_is_exact_at_far_positions():
    positions = torch.tensor([0, 1, 77, 40_000, 1_000_000], dtype=torch.int32)
    frequencies = 1e6 ** -torch.linspace(0, 1, 40)
    expected, actual = (table(positions, frequencies, 1.2) for table in twins(rope_table))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_rope_table_shifts_each_frequency_along_its_axis():
    positions = torch.tensor([0, 9, 40_000], dtype=torch.int32)
    offsets = torch.tensor([[0, 0, 0], [-5, -4, -3], [-900, -2, -77], [1, 1, 1]], dtype=torch.int32)
    frequencies, axes = 1e6 ** -torch.linspace(0, 1, 40), torch.arange(40, dtype=torch.int32) % 3
    for table in twins(rope_table):
        actual = table(positions, frequencies, 1.2, offsets, axes)
        for axis in range(3):
            expected = rope_table(positions + offsets[:3, axis], frequencies, 1.2)
            torch.testing.assert_close(actual[..., axis::3], expected[..., axis::3], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (16, 8, 128), (2, 1, 80)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_cache(dtype, heads, kv_heads, dim, normed):
    qkv = torch.randn(6, (heads + 2 * kv_heads) * dim, dtype=dtype)
    cos_sin, kv_indices = torch.randn(6, 2, dim // 2), torch.randperm(20).int()[:6]
    norms = [torch.randn(dim, dtype=dtype) if normed else None for _ in range(2)]
    results = []
    for rotate in twins(rotate_and_cache):
        keys, values = torch.ones(2, 5, 4, kv_heads, dim, dtype=dtype)
        results.append((rotate(qkv, cos_sin, keys, values, kv_indices, *norms, 1e-6), keys, values))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("rotating", "adjacent"), [(4, False), (12, False), (12, True), (4, True)])
def test_whole_norms_and_partial_or_adjacent_rope(dtype, rotating, adjacent):
    qkv, cos_sin = torch.randn(3, 10 * 24, dtype=dtype), torch.randn(3, 2, rotating)
    norms, kv_indices = (
        [torch.randn(heads * 24, dtype=dtype) for heads in (6, 2)],
        torch.randperm(4).int()[:3],
    )
    results = []
    for measure, rotate in zip(twins(mean_squares), twins(rotate_and_cache), strict=True):
        means, (keys, values) = measure(qkv, 6 * 24, 2 * 24, 0.5), torch.ones(2, 1, 4, 2, 24, dtype=dtype)
        queries = rotate(qkv, cos_sin, keys, values, kv_indices, *norms, 1e-6, means, adjacent)
        results.append((means, queries, keys, values))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


def test_gated_heads_of_256_with_float32_norms(dtype):
    qkv, gates = torch.randn(3, (5 + 2 + 5) * 256, dtype=dtype).tensor_split([7 * 256], dim=1)
    cos_sin, kv_indices, norms = torch.randn(3, 2, 32), torch.randperm(4).int()[:3], torch.randn(2, 256)
    results = []
    for rotate, gate in zip(twins(rotate_and_cache), twins(multiply_by_sigmoid), strict=True):
        keys, values = torch.ones(2, 1, 4, 1, 256, dtype=dtype)
        queries = rotate(qkv, cos_sin, keys, values, kv_indices, *norms, 1e-6).flatten(1)
        gate(gated := queries.clone(), gates)
        assert_close(gated, queries * gates.float().sigmoid())
        results.append((queries, keys, values))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


def test_an_fp8_cache_saturates():
    qkv, cos_sin = torch.tensor([[1.0, 1, 3000, -0.5, 2, -9000]]), torch.tensor([[[1.0], [0.0]]])
    for rotate in twins(rotate_and_cache):
        keys, values = torch.zeros(2, 1, 1, 1, 2).to(FP8)
        rotate(qkv, cos_sin, keys, values, torch.zeros(1, dtype=torch.int32))
        assert [cache.float().flatten().tolist() for cache in (keys, values)] == [[448, -0.5], [2, -448]]


def test_kv_scales_divide_the_cache_and_multiply_the_queries():
    qkv, cos_sin = 4000 * torch.randn(3, 10 * 8), torch.randn(3, 2, 2)
    kv_indices, scales = torch.arange(3).int(), torch.tensor([[64.0, 256], [128, 512]])
    keys, values = torch.empty(2, 1, 3, 2, 8)
    queries = rotate_and_cache(qkv, cos_sin, keys, values, kv_indices)
    for rotate in twins(rotate_and_cache):
        caches = torch.zeros(2, 1, 3, 2, 8).to(FP8)
        scaled = rotate(qkv, cos_sin, *caches, kv_indices, scales=scales)
        assert_close(scaled, queries * scales[0].repeat_interleave(3)[:, None])
        for cache, exact, scale in zip(caches, (keys, values), scales, strict=True):
            torch.testing.assert_close(cache.float(), exact / scale[:, None], rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_gather_inputs(page_size):
    rows, _ = scattered_rows([1, 1, 700, 0, 5, 3], [9, 1, 730, 0, 5, 0], page_size)
    tokens, newest = torch.randint(99, (710,)).int(), torch.randint(99, (8,)).int()
    tokens[:2] = -1
    expected, actual = (gather(tokens, newest, rows, page_size) for gather in twins(gather_inputs))
    assert [part.tolist() for part in actual] == [part.tolist() for part in expected]
    assert actual[0][:2].tolist() == newest[rows.slots[:2]].tolist()
    assert actual[1].tolist() == [8, 0, *range(30, 730), *range(5), 0, 0, 0]
