"""The CPU's compiled kernels equal their PyTorch references."""

import pytest
import torch

from minisgl_kernels.attention.decode import decode_attention
from minisgl_kernels.attention.rows import gather_inputs, kv_indices_of
from minisgl_kernels.elementwise.activation import SILU, Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.elementwise.rope import rope_table, rotate_and_cache
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.panels import Panels, panel_linear
from minisgl_kernels.sampling.sampling import NO_TOKEN, Setting, sample
from minisgl_kernels.selection import numba_twin
from tests.kernels.twins import assert_close, ints, scattered_rows

DTYPES = pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True, params=[1, 2], ids=["one thread", "two"])
def on_the_cpu(request, seeded_on_the_best_device):
    torch.set_num_threads(request.param)
    with torch.device("cpu"):
        yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("m", "n", "k"), [*((m, 70, 33) for m in range(1, 8)), (61, 64, 2000), (2, 2, 1)])
def test_a_gemm_of_panels(m, n, k, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    weight, bias, inputs = (
        (torch.randn(n, k) * k**-0.5).bfloat16(),
        torch.randn(n),
        torch.randn(m, k + 1)[:, 1:],
    )
    panels, norm, before = Panels.of(weight), Norm(torch.randn(k), 1e-5), torch.randn(m, n + 1)
    assert panels.to_dense().equal(weight.float())
    for epilogue in (
        Epilogue,
        lambda: Epilogue(norm, SILU),
        lambda: Epilogue(norm, Activation("gelu_tanh")),
        lambda: Epilogue(out=before[:, 1:].clone(), accumulate=True),
        lambda: Epilogue(out=before.clone()[:, 1:], accumulate=True),
        lambda: Epilogue(out=torch.full((m, n), torch.nan)),
    ):
        for given in (bias, None):
            expected = linear(inputs, weight.float(), given, epilogue())
            for kernel in (panel_linear, numba_twin(panel_linear)):
                assert_close(kernel(inputs, panels, given, epilogue()), expected)


def test_silu_at_its_extremes():
    gates = torch.tensor([-1e30, -200, -20, 0, 20, 200, 1e30, torch.inf, torch.nan])[:, None]
    panels = Panels.of(torch.tensor([[1.0, 0], [0, 1]]).bfloat16())
    inputs = torch.cat([gates, torch.ones_like(gates)], 1)
    actual = numba_twin(panel_linear)(inputs, panels, None, Epilogue(activation=SILU))
    torch.testing.assert_close(
        actual, panel_linear(inputs, panels, None, Epilogue(activation=SILU)), equal_nan=True
    )


@DTYPES
@pytest.mark.parametrize(("tokens", "rotary", "normed"), [(1, 16, False), (19, 8, True)])
def test_rotate_and_cache(kind, tokens, rotary, normed):
    qkv, indices = torch.randn(tokens, 10 * 16 + 5, dtype=kind)[:, :160], torch.randperm(32)[:tokens].int()
    cos_sin = rope_table(torch.arange(tokens) * 7, torch.rand(rotary // 2), 1.0)
    norms, results = (*torch.randn(2, 16, dtype=kind), 1e-6) if normed else (), []
    for kernel in (numba_twin(rotate_and_cache), rotate_and_cache):
        caches = torch.zeros(2, 8, 4, 2, 16, dtype=kind)
        results.append((kernel(qkv, cos_sin, *caches, indices, *norms), caches))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@DTYPES
@pytest.mark.parametrize("lengths", [[77], [1, 40, 9]])
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (10, True)])
def test_decode_attention(kind, lengths, window, sinks):
    rows, num_pages = scattered_rows([1] * len(lengths), lengths, 4)
    caches = torch.full((2, num_pages * 4, 3, 16), torch.nan, dtype=kind)
    for slot, length in zip(rows.slots, lengths, strict=True):
        seen = torch.arange(max(0, length - (window or length)), length)
        caches[:, kv_indices_of(rows.page_table, slot, seen, 4)] = torch.randn(
            2, len(seen), 3, 16, dtype=kind
        )
    caches, queries = caches.view(2, -1, 4, 3, 16), 2 * torch.randn(len(lengths) + 1, 9, 16, dtype=kind)
    actual, expected = torch.full_like(queries, 7), torch.full_like(queries, 7).float()
    options = {"scale": 0.3, "sinks": torch.linspace(-2, 6, 9, dtype=kind) if sinks else None}
    numba_twin(decode_attention)(queries, *caches, actual, rows, window, None, **options)
    decode_attention(queries.float(), *caches.float(), expected, rows, window, None, **options)
    assert_close(actual, expected)


def test_gather_inputs():
    rows, _ = scattered_rows([1, 0, 5, 2], [9, 0, 13, 0], 4)
    given = ints([-1, 1, 2, 3, 4, 5, 0, 0]), torch.arange(50, 56).int(), rows, 4
    assert torch.stack(numba_twin(gather_inputs)(*given)).equal(torch.stack(gather_inputs(*given)))


@pytest.mark.parametrize("filters", [False, True])
def test_sample_draws_the_same_tokens(filters):
    count, vocab = 400, 3001
    logits, settings = torch.randn(count, vocab) * torch.rand(count, 1) * 8, torch.zeros(count, len(Setting))
    settings[:, Setting.INVERSE_TEMPERATURE] = torch.tensor([0, 1e-3, 1, 1.7, 1e5]).repeat(count // 5)
    logits[:10], logits[10:20], logits[20:30, :2000], logits[30:40, 900] = (
        torch.nan,
        -torch.inf,
        -torch.inf,
        torch.inf,
    )
    logits[40:50, ::2] = torch.nan
    keys, lengths = torch.randint(-(2**31), 2**31, (count, 2)).int(), torch.randint(9999, (count,)).int()
    cutoffs = torch.full((count,), 0.01) if filters else None
    given, results = (logits, torch.randperm(count).int(), lengths, settings, keys, cutoffs), []
    for kernel in (numba_twin(sample), sample):
        kernel(*given, *(both := torch.zeros(2, count, dtype=torch.int32)))
        results.append(both)
    assert results[0].equal(results[1]) and (results[0][1, :20] == NO_TOKEN).all()
