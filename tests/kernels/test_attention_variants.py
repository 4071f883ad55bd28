"""Sinks, heads of 512, and the options of `rotate_and_cache` that only some families use."""

import math

import pytest
import torch

from minisgl_kernels.attention.rope import rotate_and_cache
from tests.kernels.twins import assert_close, ints, twins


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
