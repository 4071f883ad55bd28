import pytest
import torch

from minisgl_kernels.attention.rows import gather_inputs
from minisgl_kernels.gemm.quantised import FP8
from minisgl_kernels.latent import indexer_triton
from minisgl_kernels.latent.indexer import choose_keys
from minisgl_kernels.latent.sparse import LatentCache, latent_attention, rotate_pairs
from tests.kernels.twins import assert_close, ints, scattered_rows, twins

ON_GPU = torch.cuda.is_available()
either_cache = pytest.mark.parametrize("fp8", [False, True], ids=["floats", "fp8"])


@pytest.mark.parametrize("adjacent", [True, False])
def test_pairs_rotate_inside_a_wider_tensor(dtype, adjacent):
    whole, cos_sin = torch.randn(3, 5, 40, dtype=dtype), torch.randn(3, 2, 6)
    expected, actual = whole.clone(), whole.clone()
    for twin, target in zip(twins(rotate_pairs), (expected, actual), strict=True):
        twin(target[..., 20:32], cos_sin, adjacent)
    assert_close(actual, expected)


@either_cache
@pytest.mark.parametrize(
    ("tokens", "heads", "rank", "top"),
    [(2, 3, 24, 70), (5, 3, 24, 70), *[(3, 64, 512, 2048), (200, 8, 512, 2048)] * ON_GPU],
)
def test_attention_to_chosen_latents(dtype, fp8, tokens, heads, rank, top):
    latents = torch.randn(5000, rank).to(FP8 if fp8 else dtype)
    cache = LatentCache(latents, torch.randn(5000, rank // 8, dtype=dtype), torch.rand(rank, dtype=dtype))
    queries = torch.randn(heads, tokens, rank, dtype=dtype)
    rotary_queries = torch.randn(tokens, heads, rank, dtype=dtype)[..., -rank // 8 :]
    chosen = torch.randint(5000, (tokens, top), dtype=torch.int32)
    positions = ints([0, 3 * top, top // 2, top - 1, 33] * tokens)[:tokens]
    chosen[0, 1:] = 2**30  # past a token's own keys
    expected, actual = (
        twin(queries, rotary_queries, cache, chosen, positions, rank**-0.5)
        for twin in twins(latent_attention)
    )
    assert_close(actual, expected)


@either_cache
def test_the_best_keys_are_chosen_and_ties_go_to_the_earliest(dtype, fp8, monkeypatch):
    lengths, top, heads, size = ([9000, 7, 2050], 2048, 32, 128) if ON_GPU else ([150, 7, 21], 20, 2, 12)
    monkeypatch.setattr(indexer_triton, "SCRATCH_SCORES", 4 * max(lengths))
    rows, num_pages = scattered_rows([2, 1, 3], lengths, 16)
    _, positions, _ = gather_inputs(ints([0] * 6), ints([0] * 9), rows, 16)
    # Small whole numbers: every score is exact, and many are equal.
    keys = torch.randint(-2, 3, (num_pages, 16, size)).to(FP8 if fp8 else dtype)
    queries, weights = (
        torch.randint(-2, 3, (6, heads, size)).to(dtype),
        torch.randint(-2, 3, (6, heads)).to(dtype),
    )
    expected, actual = (
        twin(queries, weights, keys, rows, positions, top, max(lengths)) for twin in twins(choose_keys)
    )
    for token, position in enumerate(positions.tolist()):
        assert sorted(actual[token, : position + 1].tolist()) == sorted(
            expected[token, : position + 1].tolist()
        )
