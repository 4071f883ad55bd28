import pytest
import torch

from minisgl_kernels.gemm.lora import TILE_TOKENS, add_lora
from tests.kernels.twins import assert_close, ints, twins


@pytest.mark.parametrize(("k", "n", "rank"), [(64, 40, 3), (1100, 300, 48)])
def test_each_token_gets_its_own_adapter_or_none(dtype, k, n, rank):
    tokens = {2: [0, *range(4, 22)], 0: [23, 2]}
    tiles = [
        [adapter, *(own[first:] + [-1] * TILE_TOKENS)[:TILE_TOKENS]]
        for adapter, own in tokens.items()
        for first in range(0, len(own), TILE_TOKENS)
    ]
    tiles = ints(tiles + [[-1] * (1 + TILE_TOKENS)] * 2)
    inputs, before = torch.randn(25, k + 8, dtype=dtype)[:, :k], torch.randn(25, n, dtype=dtype)
    a, b = torch.randn(3, rank, k, dtype=dtype) * k**-0.5, torch.randn(3, n, rank, dtype=dtype) * rank**-0.5
    expected = before.float().clone()
    for adapter, own in tokens.items():
        expected[own] += inputs[own].float() @ a[adapter].float().T @ b[adapter].float().T
    for kernel in twins(add_lora):
        kernel(inputs, a, b, tiles, out := before.clone())
        assert_close(out, expected)
        assert torch.equal(out[[1, 3, 22, 24]], before[[1, 3, 22, 24]])
