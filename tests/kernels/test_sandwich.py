"""The kernels that Gemma's block, router and head add."""

import pytest
import torch
import torch.nn.functional as F

from minisgl_kernels.elementwise.gelu_gate import gelu_gate
from minisgl_kernels.elementwise.norm import Norm, add_normed
from minisgl_kernels.elementwise.soft_cap import soft_cap
from minisgl_kernels.moe.routing import route
from tests.kernels.twins import assert_close, twins


@pytest.mark.parametrize(("width", "scaled", "branches"), [(24, 0, 0), (5376, 1, 0), (2816, 1, 1)])
def test_add_normed(dtype, width, scaled, branches):
    residual = torch.randn(3, width, dtype=dtype)
    update = 300 * torch.randn(*[2] * branches, 3, width, dtype=dtype)  # its squares overflow float16
    norm = Norm(torch.randn(width, dtype=dtype if scaled else torch.float32), 1e-6)
    scale = torch.tensor([0.3], dtype=dtype) if scaled else None
    weights = torch.randn(2 * width, dtype=dtype) if branches else None
    expected, actual = residual.clone(), residual.clone()
    for add, into in zip(twins(add_normed), (expected, actual), strict=True):
        assert add(into, update, norm, scale, weights) is into
    assert_close(actual, expected)


@pytest.mark.parametrize("width", [24, 256])
def test_gelu_gate(dtype, width):
    gates, values = 3 * torch.randn(3, width, dtype=dtype), torch.randn(3, 4, width, dtype=dtype)[:, 2]
    for gate in twins(gelu_gate):
        assert_close(gate(gates.clone(), values), F.gelu(gates.float(), approximate="tanh") * values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's exp overflows, harmlessly
def test_soft_cap():
    logits = 40 * torch.randn(2, 2500)
    logits[0, :2] = torch.tensor([1e30, -1e30])
    for cap in twins(soft_cap):
        cap(capped := logits.clone(), 30.0)
        torch.testing.assert_close(capped, 30 * torch.tanh(logits / 30), atol=3e-5, rtol=0)


def test_expert_scales_change_the_weights_and_not_the_choice(dtype):
    logits, scales = torch.randn(3, 100), 4 * torch.rand(100, dtype=dtype)
    choices, weights = route(logits, 6, True)
    for twin in twins(route):
        chosen, scaled = twin(logits, 6, True, expert_scales=scales)
        assert torch.equal(chosen, choices)
        assert_close(scaled, weights * scales[choices])
