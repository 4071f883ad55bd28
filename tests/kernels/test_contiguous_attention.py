import pytest
import torch

from minisgl_kernels.attention.contiguous import contiguous_attention
from minisgl_kernels.card import card_of
from tests.kernels.twins import assert_close, twins


@pytest.fixture
def half():
    if not card_of(torch.empty(0).device).has_large_tiles:
        pytest.skip("needs Hopper")
    return torch.bfloat16 if torch.cuda.is_available() else torch.float16


def check(queries, keys, values, sinks=None):
    reference, triton = twins(contiguous_attention)
    scale, count = queries.shape[2] ** -0.5, len(queries)
    expected, actual = queries.float().clone(), queries.new_full((count + 2, *queries.shape[1:]), 7)
    reference(queries.float(), keys.float(), values.float(), expected, scale, sinks)
    triton(queries, keys, values, actual[1:-1], scale, sinks)
    assert_close(actual[1:-1], expected)
    assert (actual[[0, -1]] == 7).all()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(
    ("count", "length", "heads", "kv_heads", "dim"),
    [(130, 130, 4, 2, 128), (131, 333, 3, 1, 64), (1, 200, 2, 2, 256)],
)
def test_a_chunk_on_any_prefix(half, count, length, heads, kv_heads, dim, has_sinks):
    # NaN follows the keys in memory, so a read past their end shows.
    keys, values = torch.full((2, length + 128, kv_heads, dim), torch.nan, dtype=half)[:, :length].normal_()
    sinks = 3 * torch.randn(heads) if has_sinks else None
    check(2 * torch.randn(count, heads, dim, dtype=half), keys, values, sinks)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about the overflow
@pytest.mark.parametrize("lead", [-120, 30, 65, 80, 120])
def test_an_early_key_may_outscore_the_nearest_by_any_amount(half, lead):
    for dtype in (torch.float16, half if torch.cuda.is_available() else torch.float32):
        queries, (keys, values) = torch.randn(40, 2, 64), torch.randn(2, 300, 1, 64)
        queries[:, :, 0], keys[:, :, 0], keys[[3, 70], :, 0] = 8, 0, lead
        check(queries.to(dtype), keys.to(dtype), (1000 * values).to(dtype))
