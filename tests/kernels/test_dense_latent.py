"""Both forms of dense latent attention, in PyTorch and in Triton, against attention as it is defined."""

import pytest
import torch

from minisgl.attention.backend import DenseLatentShape, Rows
from minisgl.attention.dense_latent_backend import DenseLatentBackend
from minisgl.core.model_spec import LatentSpec, RopeSpec
from minisgl.core.plan import StepPlan
from minisgl_kernels.attention.rows import kv_indices_of
from minisgl_kernels.gemm.quantised import FP8
from minisgl_kernels.latent import absorbed, softmax
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.latent.tiling import Tiling
from minisgl_kernels.selection import choose_kernels
from tests.kernels.twins import TOLERANCE, scattered_rows, twins

ON_GPU = torch.cuda.is_available()
SLOW = [] if ON_GPU else [pytest.mark.slow]  # in the interpreter
PAGE_SIZE = 4


def backend_for(heads, nope, rotary, value, rank, dtype, triton):
    rope, device = RopeSpec(rotary, 1e4), torch.empty(0).device
    sizes = {"head_dim": nope + rotary, "value_dim": value, "kv_rank": rank, "query_rank": None}
    spec = LatentSpec(num_heads=heads, scale=(nope + rotary) ** -0.5, rope=rope, **sizes)
    return DenseLatentBackend(DenseLatentShape(device, choose_kernels(triton), spec, heads, dtype), PAGE_SIZE)


def check(backend, counts, lengths, num_decodes, fp8=False):
    """Returns the plan. The cache holds NaN wherever no row has a token."""
    spec, dtype = backend.shape.spec, backend.shape.dtype
    paged, num_pages = scattered_rows(counts, lengths, PAGE_SIZE)
    heads, rotary, starts = spec.num_heads, spec.rope.size, paged.starts.tolist()
    latents, rotary_keys = (torch.full((num_pages * PAGE_SIZE, n), torch.nan) for n in (spec.kv_rank, rotary))
    places = [
        kv_indices_of(paged.page_table, slot, torch.arange(length), PAGE_SIZE)
        for slot, length in zip(paged.slots, lengths, strict=True)
    ]
    for buffer in (latents, rotary_keys):
        buffer[torch.cat(places)] = torch.randn(sum(lengths), buffer.shape[1])
    gain = (0.5 + torch.rand(spec.kv_rank)).to(dtype)
    cache = LatentCache(latents.to(FP8 if fp8 else dtype), rotary_keys.to(dtype), gain)
    kv_up = torch.randn(heads * (spec.head_dim - rotary + spec.value_dim), spec.kv_rank) / spec.kv_rank**0.5
    kv_up, queries = kv_up.to(dtype), torch.randn(sum(counts), heads, spec.head_dim, dtype=dtype)

    plan = backend.plan(Rows(paged, lengths, starts, PAGE_SIZE), num_decodes, len(counts) - num_decodes)
    actual = plan(queries, cache, kv_up, spec.scale).float()
    for at, start, count in zip(places, starts, counts, strict=False):
        visible = torch.ones(count, len(at), dtype=torch.bool).tril(len(at) - count)
        own, expected = cache.latents.float()[at] * gain, torch.empty_like(actual[start : start + count])
        for head, up in enumerate(kv_up.float().chunk(heads)):  # all at once would take tens of GB
            keys, values = (own @ up.T).split([spec.head_dim - rotary, spec.value_dim], 1)
            keys = torch.cat([keys, cache.rotary_keys[at]], 1)
            scores = queries[start : start + count, head].float() @ keys.T * spec.scale
            expected[:, head] = scores.where(visible, -torch.inf).softmax(1) @ values
        error = (actual[start : start + count] - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
        assert error.max() <= TOLERANCE[dtype]
    return plan


@pytest.mark.parametrize("triton", [False, True], ids=["torch", "triton"])
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=SLOW)], ids=["floats", "fp8"])
def test_decodes_and_short_and_long_chunks_in_one_step(dtype, fp8, triton, monkeypatch):
    monkeypatch.setattr(absorbed, "SLICE_KEYS", 40)
    monkeypatch.setattr(softmax, "MAX_SCORES", 1000)
    backend = backend_for(2, 24, 8, 12, 40, dtype, triton)
    backend.long_chunk, backend.slice_keys = 18, 32
    plan = check(backend, [1, 1, 20, 9, 35, 1], [270, 1, 45, 135, 35, 3], 2, fp8)
    assert [len(one.offsets) for one in plan.slices] == [1, 3, 1]
    assert all(splits.partials[-1] > 1 for _, splits in plan.absorbed)


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=SLOW)], ids=["torch", "triton"])
@pytest.mark.parametrize(("long_chunk", "slice_keys"), [(2, 64), (2, 256), (999, 64)])
def test_a_prompt_of_several_tiles(dtype, triton, long_chunk, slice_keys):
    backend = backend_for(3, 8, 4, 20, 24, dtype, triton)
    backend.long_chunk, backend.slice_keys = long_chunk, slice_keys
    check(backend, [140, 2], [160, 2], 0)


def test_a_long_row_gets_most_programs_and_partial_results_are_bounded():
    lengths = [100_000, *torch.randint(0, 300, (299,)).tolist()]
    rows, _ = scattered_rows([1] * 290 + [0] * 5 + [30] * 5, lengths, 4096)
    expected, actual = (
        twin(rows, 16, 440, Tiling(16, 32, 8, 3), 264) for twin in twins(absorbed.split_latent_rows)
    )
    assert [one.tolist() for one in actual[3:]] == [one.tolist() for one in expected[3:]]
    assert actual.programs[1] > 100 and actual.partials[-1] < 2 * 264
    assert actual.programs[-1] <= 264 + 440 + len(lengths)


def test_only_a_long_chunk_of_a_long_prompt_gives_up_its_graph():
    backend = backend_for(16, 128, 64, 128, 512, torch.bfloat16, False)
    assert backend.long_chunk == 257
    assert not backend.prefers_eager(StepPlan(counts=[1, 1024], lengths=[100_000, 1024]))
    assert not backend.prefers_eager(StepPlan(counts=[200], lengths=[100_000]))
    assert backend.prefers_eager(StepPlan(counts=[1, 1700], lengths=[9, 20_000]))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("fp8", [False, True], ids=["floats", "fp8"])
@pytest.mark.parametrize(
    ("heads", "nope", "value"), [(8, 128, 128), (16, 128, 128), (128, 128, 128), (20, 192, 256)]
)
def test_real_sizes(dtype, fp8, heads, nope, value):
    backend = backend_for(heads, nope, 64, value, 512, dtype, True)
    check(backend, [1], [40_000], 1, fp8)
    backend.slice_keys = min(backend.slice_keys, 8192)  # with few heads, one slice would hold all the rows
    plan = check(backend, [1, 1, 1, 700, 30, 900], [9000, 1, 70, 700, 5000, 20_000], 3, fp8)
    assert len(plan.slices) > 1
