"""Every kernel that fuses a gate honours its activation, and the experts' kernels their biases."""

import math

import pytest
import torch

from minisgl_kernels.elementwise.activation import (
    Activation,
    activate_and_multiply,
    invariant_activate_and_multiply,
)
from minisgl_kernels.elementwise.norm import Norm, rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit.linear import Kind, dequantise, four_bit_linear
from minisgl_kernels.gemm.fp8.linear import fp8_linear
from minisgl_kernels.gemm.invariant import invariant_linear
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.quantised import quantise
from minisgl_kernels.moe.experts import invariant_run_experts, run_experts
from minisgl_kernels.moe.routing import route
from tests.kernels.test_experts import HALF, SLOW, block_fp8, four_bit_stack
from tests.kernels.twins import assert_close, twins

GELU, CLAMPED = Activation("gelu_tanh"), Activation("clamped_swiglu", 1.25)
STACKS = {
    "floats": lambda *shape: torch.randn(shape, dtype=HALF) * shape[2] ** -0.5,
    "fp8": block_fp8,
    "int4": lambda *shape: four_bit_stack(*shape, HALF, Kind.INT4, 64),
    "nvfp4": lambda *shape: four_bit_stack(*shape, HALF, Kind.NVFP4, 16),
    "mxfp4": lambda *shape: four_bit_stack(*shape, HALF, Kind.MXFP4, 32),
}


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (GELU, lambda x, y: x / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) * y),
        (
            CLAMPED,
            lambda x, y: (
                min(x, 1.25) / (1 + math.exp(-1.702 * min(x, 1.25))) * (max(-1.25, min(y, 1.25)) + 1)
            ),
        ),
    ],
)
def test_each_form_follows_the_formula_and_keeps_a_nan(activation, formula):
    gate_up = 3 * torch.randn(1, 80)
    expected = torch.tensor([[formula(*pair) for pair in gate_up.view(2, -1).T.tolist()]])
    for activate in (*twins(activate_and_multiply), invariant_activate_and_multiply):
        assert_close(activate(gate_up, activation), expected)
        assert activate(torch.tensor([[torch.nan, 1, 1, torch.nan]]), activation).isnan().all()


@pytest.mark.parametrize("rows", [1, pytest.param(5, marks=SLOW), pytest.param(400, marks=SLOW)])
@pytest.mark.parametrize("kernel", [linear, invariant_linear, fp8_linear, four_bit_linear])
def test_dense_gemms(kernel, rows):
    inputs, weight = 2 * torch.randn(rows, 128, dtype=HALF), STACKS["floats"](1, 16, 128)[0]
    weight = {
        fp8_linear: quantise(weight, 1, 128),
        four_bit_linear: STACKS["int4"](1, 16, 128).expert(0),
    }.get(kernel, weight)
    expected, actual = (twin(inputs, weight, None, Epilogue(None, GELU)).float() for twin in twins(kernel))
    rounds_inputs = kernel is fp8_linear and rows > 1
    assert (actual - expected).norm() < (0.08 if rounds_inputs else 0.015) * expected.norm()


def run_both(
    name, tokens, hidden_size, width, activation=CLAMPED, per_token=2, kernel=run_experts, first_rank=True
):
    experts = per_token + 1
    stacks = STACKS[name](experts, 2 * width, hidden_size), STACKS[name](experts, hidden_size, width)
    hidden, norm = torch.randn(tokens, hidden_size, dtype=HALF), Norm(torch.rand(hidden_size) + 0.5, 1e-6)
    biases = torch.randn(experts * 2 * width, dtype=HALF), torch.randn(experts * hidden_size, dtype=HALF) / 4
    biases = biases if first_rank else (biases[0], None)
    routing, expected = route(torch.randn(tokens, experts), per_token, True), hidden.float()
    wide = [[one.float() if torch.is_tensor(one) else one for one in pair] for pair in (stacks, biases)]
    run_experts(expected, *wide[0], *routing, expected, norm, first_rank, activation, wide[1])
    twins(kernel)[1](hidden, *stacks, *routing, hidden, norm, first_rank, activation, biases)
    return hidden, expected


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("floats", 1),
        ("floats", 3),
        ("mxfp4", 3),
        *(pytest.param(*case, marks=SLOW) for case in [("int4", 1), ("nvfp4", 1), ("nvfp4", 3)]),
    ],
)
def test_biased_experts(name, tokens):
    assert_close(*run_both(name, tokens, 64, 64))


@pytest.mark.parametrize("tokens", [pytest.param(tokens, marks=SLOW) for tokens in (1, 3)])
def test_biased_fp8_experts(tokens):
    actual, expected = run_both("fp8", tokens, 128, 128)
    assert (actual - expected).norm() < 0.03 * expected.norm()
    assert_close(*run_both("fp8", tokens, 128, 128, GELU, kernel=invariant_run_experts))


@pytest.mark.parametrize("first_rank", [pytest.param(first, marks=SLOW) for first in (True, False)])
def test_one_token_in_mxfp4(first_rank):
    assert_close(*run_both("mxfp4", 1, 32, 32, per_token=1 + first_rank, first_rank=first_rank))


@pytest.mark.parametrize(
    ("k", "per_token"), [(96, 1), *(pytest.param(*case, marks=SLOW) for case in [(2880, 4), (1120, 3)])]
)
def test_mxfp4_gemvs_on_rows_that_end_within_a_block(k, per_token):
    from minisgl_kernels.moe.mxfp4_one_token_triton import mxfp4_down_gemv, mxfp4_gate_up_gemv

    gate_up, down, inputs = (
        STACKS["mxfp4"](5, 16, k),
        STACKS["mxfp4"](5, 8, k),
        torch.randn(per_token, k, dtype=HALF),
    )
    choices, weights = route(torch.randn(1, 5), per_token, True)
    bias, norm = torch.randn(5, 16, dtype=HALF), Norm(torch.rand(k) + 0.5, 1e-6)
    sums = dequantise(gate_up, torch.float32) @ rms_norm(inputs[0].float(), *norm) + bias
    widened = mxfp4_gate_up_gemv(inputs[:1], norm, gate_up, bias, choices[:, :1], CLAMPED)
    assert_close(widened, activate_and_multiply(sums, CLAMPED)[choices[0, :1]])
    mxfp4_down_gemv(inputs, down, None, choices, weights, out := inputs.new_empty(1, 8), False)
    assert_close(
        out, weights @ (dequantise(down, torch.float32)[choices[0]] @ inputs.float()[..., None])[..., 0]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("number", [pytest.param(number, marks=SLOW) for number in (0, math.nan)])
def test_rounding_to_integers_keeps_zeros_and_a_nan(number):
    hidden, out = torch.zeros(2, 1, 32, dtype=HALF)
    hidden[0, 21] = number
    stacks, biases = (STACKS["mxfp4"](1, n, 32) for n in (64, 32)), (torch.zeros(64, dtype=HALF), None)
    twins(run_experts)[1](
        hidden, *stacks, *route(torch.ones(1, 1), 1, True), out, None, False, CLAMPED, biases
    )
    torch.testing.assert_close(out, torch.full_like(out, number), equal_nan=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 8, 24, 64, 1000])
@pytest.mark.parametrize("width", [2880, 1440, 736, 352])
def test_the_sizes_of_gpt_oss_on_each_count_of_ranks(tokens, width):
    assert_close(*run_both("mxfp4", tokens, 2880, width, per_token=4))
