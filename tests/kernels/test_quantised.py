import pytest
import torch

from minisgl_kernels.elementwise.norm import Norm, rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.fp8_linear import fp8_linear
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.quantised import FP8, Quantised, dequantise, quantise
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
    return (numbers * 2.0 ** -torch.randint(6, 9, (rows, k // 128, 1)).repeat(1, 1, 128).flatten(1)).to(dtype)


REAL = [(rows, *size, 128, 128) for rows in (1, 16, 100, 250, 1001) for size in [(6144, 4096), (4096, 3072)]]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "n", "k", "group_n", "group_k"),
    [
        (1, 24, 1152, 4, 128),
        (5, 128, 256, 64, 64),
        (70, 36, 128, 2, 128),
        (3, 16, 128, 8, 32),
        *REAL * ON_GPU,
    ],
)
def test_fp8_gemms(dtype, rows, n, k, group_n, group_k, gated):
    weight, inputs = random_fp8(n, k, group_n, group_k), exact_in_fp8(rows, k, dtype)
    bias, before = torch.randn(n, dtype=dtype), torch.randn(rows, n // (1 + gated), dtype=dtype)
    reference, triton = twins(fp8_linear)
    actual = triton(inputs, weight, bias, Epilogue(None, gated, before.clone(), True))
    expected = reference(inputs.float(), weight, bias.float(), Epilogue(None, gated, before.float(), True))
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


def random_int4(n, k, group_n, group_k):
    values = torch.randint(-128, 128, (n, k // 2), dtype=torch.int8)
    return Quantised(values, torch.rand(n // group_n, k // group_k) * k**-0.5 / 2, group_n, group_k)


@pytest.mark.parametrize(("make", "group_n"), [(random_fp8, 32), (random_int4, 1)])
@pytest.mark.parametrize(
    ("tokens", "group_k"), [(1, 32), (2, 64), (20, 32), *[(3, 128), (900, 128)] * ON_GPU]
)
def test_quantised_experts(dtype, make, group_n, tokens, group_k):
    experts, hidden_size, width = (16, 1024, 384) if group_k == 128 else (3, 128, 64)
    gate_up = make(experts * 2 * width, hidden_size, group_n, group_k).unflatten(0, (experts, -1))
    down = make(experts * hidden_size, width, group_n, group_k).unflatten(0, (experts, -1))
    hidden, weights = torch.randn(tokens, hidden_size, dtype=dtype), torch.rand(tokens, 2)
    choices = torch.rand(tokens, experts).topk(2).indices.int()
    actual, expected = torch.zeros_like(hidden), torch.zeros_like(hidden).float()
    reference, triton = twins(run_experts)
    reference(hidden.float(), gate_up, down, choices, weights, expected)
    triton(hidden, gate_up, down, choices, weights, actual)
    assert_close(actual, expected)
