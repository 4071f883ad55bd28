import pytest
import torch

from minisgl_kernels.card import card_of
from minisgl_kernels.elementwise.activation import SILU
from minisgl_kernels.elementwise.norm import Norm, rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.fp8.linear import fp8_linear, invariant_fp8_linear
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.quantised import FP8, dequantise, quantise
from minisgl_kernels.moe.experts import run_experts
from tests.kernels.twins import assert_close, twins

ON_GPU = torch.cuda.is_available()


def random_fp8(n, k, group_n, group_k):
    matrix = quantise(torch.randn(n, k) * k**-0.5, group_n, group_k)
    return matrix._replace(
        values=matrix.values.contiguous(), scales=matrix.scales * (0.5 + torch.rand_like(matrix.scales))
    )


def exact_in_fp8(rows, k, dtype):
    """Rounding changes nothing of these, since each run of 32 holds FP8's largest number."""
    numbers = (100 * torch.randn(rows, k)).clamp(-448, 448).to(FP8).float()
    numbers[:, ::32] = 448
    exponents = torch.randint(6, 9, (rows, -(-k // 128))).repeat_interleave(128, 1)[:, :k]
    return (numbers * 2.0**-exponents).to(dtype)


REAL = [(rows, *size, 128, 128) for rows in (1, 16, 100, 250, 1001) for size in [(6144, 4096), (4096, 3072)]]
REAL += [(1, 4096, 12288, 128, 128)]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "n", "k", "group_n", "group_k"),
    [
        (1, 24, 1152, 4, 128),
        (5, 128, 256, 64, 64),
        (70, 36, 128, 2, 128),
        (3, 16, 128, 8, 32),
        (1, 24, 1184, 1, 1184),
        (5, 36, 576, 1, 576),
        *REAL * ON_GPU,
        *[(1001, 6144, 576, 1, 576)] * ON_GPU,
    ],
)
def test_fp8_gemms(dtype, rows, n, k, group_n, group_k, gated):
    weight, inputs = random_fp8(n, k, group_n, group_k), exact_in_fp8(rows, k, dtype)
    bias, before = torch.randn(n, dtype=dtype), torch.randn(rows, n // (1 + gated), dtype=dtype)
    reference, triton = twins(fp8_linear)
    actual = triton(inputs, weight, bias, Epilogue(None, SILU if gated else None, before.clone(), True))
    expected = reference(
        inputs.float(), weight, bias.float(), Epilogue(None, SILU if gated else None, before.float(), True)
    )
    # Within a group_k, the tensor cores add up FP8 products in about 14 bits.
    assert_close(actual.half() if ON_GPU and dtype == torch.float32 else actual, expected)


@pytest.mark.parametrize("rows", [1, 3, *[300] * ON_GPU])
def test_a_norm_before_an_fp8_gemm_loses_no_more_than_rounding_the_inputs_does(dtype, rows):
    weight, inputs = random_fp8(256, 512, 128, 128), 3 * torch.randn(rows, 512, dtype=dtype)
    norm = Norm(torch.randn(512, dtype=dtype), 1e-5)
    normed, floats = rms_norm(inputs, *norm).float(), dequantise(weight, torch.float32)
    exact = linear(normed, floats, None, Epilogue())
    rounded = linear(dequantise(quantise(normed, 1, 128), torch.float32), floats, None, Epilogue())
    assert (twins(fp8_linear)[1](inputs, weight, None, Epilogue(norm)) - exact).norm() < 1.3 * (
        rounded - exact
    ).norm()


@pytest.fixture
def without_fp8(monkeypatch):
    """Makes the dense kernels take this card for an Ampere."""
    from minisgl_kernels.gemm.fp8 import linear_triton

    card = card_of(torch.empty(0).device)._replace(has_fp8=False, has_large_tiles=False)
    monkeypatch.setattr(linear_triton, "card_of", lambda _: card)


@pytest.mark.parametrize(
    ("rows", "by_channel"),
    [(1, False), (5, False), (70, True), (257, False), *[(1, True), (257, True)] * ON_GPU],
)
def test_a_card_without_fp8_widens_the_weight(without_fp8, monkeypatch, dtype, rows, by_channel):
    n, k = 48, 1216 if rows == 1 else 192
    monkeypatch.setattr("minisgl_kernels.gemm.workspace_triton.workspace_rows", lambda n, k: 32)
    weight, inputs = random_fp8(n, k, *((1, k) if by_channel else (6, 64))), torch.randn(rows, k, dtype=dtype)
    fused = rows <= 5 or ON_GPU  # the interpreter is slow at a norm or a gate of many rows
    gain, bias, before = (torch.randn(shape, dtype=dtype) for shape in (k, n, (rows, n // (1 + fused))))
    norm = Norm(gain, 1e-5) if fused else None
    reference, triton = twins(fp8_linear)
    actual = triton(inputs, weight, bias, Epilogue(norm, SILU if fused else None, before.clone(), True))
    epilogue = Epilogue(norm and Norm(gain.float(), 1e-5), SILU if fused else None, before.float(), True)
    expected = reference(inputs.float(), weight, bias.float(), epilogue)
    assert_close(actual.flatten(), expected.flatten())


@pytest.mark.parametrize("rows", [1, 5, 260])
def test_a_head_rounds_neither_its_inputs_nor_its_logits(rows):
    weight = random_fp8(50, 96, 1, 96)
    inputs = torch.randn(rows, 96, dtype=torch.bfloat16 if ON_GPU else torch.float16)
    reference, triton = twins(fp8_linear)
    actual = triton(inputs, weight, None, Epilogue(out=torch.empty(rows, 50)))
    assert_close(actual, reference(inputs.float(), weight, None, Epilogue()))


@pytest.mark.parametrize("has_fp8", [True, False])
def test_an_invariant_row_by_channel_has_the_same_bits_alone_as_among_others(request, has_fp8):
    if not has_fp8:
        request.getfixturevalue("without_fp8")
    weight, inputs = random_fp8(32, 96, 1, 96), exact_in_fp8(66, 96, torch.float16)
    reference, triton = twins(invariant_fp8_linear)
    together = triton(inputs, weight, None, Epilogue())
    assert_close(together, reference(inputs.float(), weight, None, Epilogue()))
    assert torch.equal(triton(inputs[65:].clone(), weight, None, Epilogue()), together[65:])


def test_cublas_gets_a_scale_for_each_row_and_each_channel():
    from minisgl_kernels.gemm.fp8.cublas_triton import cublas_takes, fp8_by_cublas

    weight, inputs = random_fp8(32, 96, 1, 96), torch.randn(7, 96) * torch.arange(1, 8)[:, None]
    norm = Norm(torch.randn(96), 1.0)
    assert cublas_takes(weight, torch.bfloat16) == ON_GPU
    rounded = dequantise(quantise(rms_norm(inputs, *norm), 1, 96), torch.float32)
    assert_close(fp8_by_cublas(inputs, norm, weight), fp8_linear(rounded, weight, None, Epilogue()))


@pytest.mark.parametrize(
    ("tokens", "group_k"), [(1, 32), (2, 64), (20, 32), *[(3, 128), (900, 128)] * ON_GPU]
)
def test_quantised_experts(dtype, tokens, group_k):
    experts, hidden_size, width = (16, 1024, 384) if group_k == 128 else (3, 128, 64)
    gate_up = random_fp8(experts * 2 * width, hidden_size, 32, group_k).unflatten(0, (experts, -1))
    down = random_fp8(experts * hidden_size, width, 32, group_k).unflatten(0, (experts, -1))
    hidden, weights = torch.randn(tokens, hidden_size, dtype=dtype), torch.rand(tokens, 2)
    choices = torch.rand(tokens, experts).topk(2).indices.int()
    actual, expected = torch.zeros_like(hidden), torch.zeros_like(hidden).float()
    reference, triton = twins(run_experts)
    reference(hidden.float(), gate_up, down, choices, weights, expected)
    triton(hidden, gate_up, down, choices, weights, actual)
    assert_close(actual, expected)
