import pytest
import torch
import torch.nn.functional as F

from minisgl.core.model_spec import Experts
from minisgl.layers.moe import MixtureOfExperts
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Runtime, pieces_of, weights_of, write_weight
from minisgl_kernels.card import card_of
from minisgl_kernels.elementwise.norm import Norm, rms_norm
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.four_bit.linear import Kind
from minisgl_kernels.gemm.quantised import dequantise, quantise
from minisgl_kernels.moe import fp8_grouped_gemm_triton, weight_tiles_triton
from minisgl_kernels.moe.experts import invariant_run_experts, run_experts
from minisgl_kernels.moe.routing import route
from minisgl_kernels.selection import choose_kernels
from tests.kernels.twins import assert_close, twins

HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16
SLOW = [] if torch.cuda.is_available() else [pytest.mark.slow]  # in the interpreter


@pytest.mark.parametrize("renormalise", [True, False])
@pytest.mark.parametrize(("experts", "per_token"), [(128, 8), (6, 3), (5, 5)])
def test_route(experts, per_token, renormalise):
    logits = 3 * torch.randn(9, experts)
    expected, actual = (twin(logits, per_token, renormalise) for twin in twins(route))
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1])


def test_route_by_sigmoids_and_a_bias():
    logits, bias = 3 * torch.randn(4, 6), torch.randn(6)
    expected, actual = (twin(logits, 3, True, bias, 2.5) for twin in twins(route))
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize(("experts", "groups", "kept", "per_token"), [(256, 8, 4, 8), (15, 3, 2, 7)])
def test_grouped_routing(experts, groups, kept, per_token):
    logits, bias = 3 * torch.randn(4, experts), torch.randn(experts) - 2
    logits[3] = torch.nan
    expected, actual = (twin(logits, per_token, True, bias, 2.5, None, groups, kept) for twin in twins(route))
    assert torch.equal(actual[0][:3], expected[0][:3])
    assert_close(actual[1][:3], expected[1][:3])
    for row in actual[0].tolist():
        assert len(set(row)) == per_token and max(row) < experts
        assert len({expert * groups // experts for expert in row}) <= kept


def test_a_group_is_scored_by_its_two_best_experts():
    bias = torch.tensor([9.0, 0, 0, 5, 6, -99])
    for twin in twins(route):
        assert twin(torch.zeros(1, 6), 2, True, bias, 1.0, None, 2, 1)[0].tolist() == [[4, 3]]


@pytest.mark.parametrize("biased", [False, True])
def test_rows_of_garbage_still_choose_distinct_experts(biased):
    logits = torch.tensor([[torch.nan] * 6, [-torch.inf] * 6, [torch.inf, torch.nan, 0, 0, 0, 0]])
    choices, _ = twins(route)[1](logits, 4, True, torch.zeros(6) if biased else None)
    assert all(len(set(row)) == 4 and set(row) <= set(range(6)) for row in choices.tolist())


def check(dtype, tokens, experts, per_token, hidden_size, width, skew=0):
    hidden = torch.randn(tokens, hidden_size, dtype=dtype)
    gate_up = torch.randn(experts, 2 * width, hidden_size, dtype=dtype) * hidden_size**-0.5
    down = torch.randn(experts, hidden_size, width, dtype=dtype) * width**-0.5
    routing = twins(route)[0](torch.randn(tokens, experts) + skew * torch.arange(experts), per_token, True)
    reference, triton = twins(run_experts)
    actual = torch.randn_like(hidden) / 10
    expected = actual.to(torch.float32, copy=True)
    reference(hidden.float(), gate_up.float(), down.float(), *routing, expected)
    triton(hidden, gate_up, down, *routing, actual)
    assert_close(actual, expected)


@pytest.mark.parametrize("skew", [0, 100], ids=["spread", "all to the same experts"])
@pytest.mark.parametrize("tokens", [1, 19, 70])
def test_run_experts(dtype, tokens, skew):
    check(dtype, tokens, experts=6, per_token=3, hidden_size=128, width=37, skew=skew)


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=SLOW)])
def test_an_invariant_token_has_the_same_bits_alone_as_among_others(dtype, packed):
    hidden = torch.randn(5, 256, dtype=dtype)
    stacks = torch.randn(4, 256, 256, dtype=dtype) / 16, torch.randn(4, 256, 128, dtype=dtype) / 16
    if packed:
        stacks = [four_bit_stack(*stack.shape, dtype, Kind.INT4, 128) for stack in stacks]
    choices, weights = twins(route)[0](torch.randn(5, 4), 2, True)
    together, alone = torch.zeros_like(hidden), torch.zeros_like(hidden[3:4])
    triton = twins(invariant_run_experts)[1]
    triton(hidden, *stacks, choices, weights, together)
    triton(hidden[3:4], *stacks, choices[3:4], weights[3:4], alone)
    assert alone.any()
    assert torch.equal(alone[0], together[3])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 16, 1000, 3100])
def test_real_sizes(tokens):
    check(torch.bfloat16, tokens, experts=128, per_token=8, hidden_size=2048, width=768)


def block_fp8(experts, n, k):
    """Every block has a size of its own, so that a wrong scale shows."""
    sizes = torch.rand(experts * n // 128, 1, k // 128, 1) + 0.2
    matrix = (torch.randn(experts * n // 128, 128, k // 128, 128) * sizes).view(-1, k) * k**-0.5
    return quantise(matrix, 128, 128).unflatten(0, (experts, -1))


def channel_fp8(experts, n, k):
    matrix = torch.randn(experts * n, k) * (torch.rand(experts * n, 1) + 0.2) * k**-0.5
    return quantise(matrix, 1, k).unflatten(0, (experts, -1))


@pytest.mark.parametrize(
    ("tokens", "make"), [(1, block_fp8), (3, block_fp8), (19, block_fp8), (3, channel_fp8), (19, channel_fp8)]
)
def test_fp8_rounds_the_inputs_of_more_than_one_token(tokens, make):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    gate_up, down = make(3, 256, 256), make(3, 256, 128)
    hidden = torch.randn(tokens, 256, dtype=dtype)
    choices, weights = route(torch.randn(tokens, 3), 1, False, shared=2)
    actual = torch.full_like(hidden, torch.nan)
    twins(run_experts)[1](hidden, gate_up, down, choices, weights, actual, accumulate=False)

    def multiply(inputs, stack):
        inputs = inputs.flatten(0, 1).to(dtype)
        inputs = dequantise(quantise(inputs, 1, 128), torch.float32) if tokens > 1 else inputs.float()
        return (dequantise(stack, torch.float32)[choices.flatten()] @ inputs[..., None]).view(tokens, 2, -1)

    gate, up = multiply(hidden[:, None].expand(-1, 2, -1), gate_up).chunk(2, -1)
    expected = (multiply(F.silu(gate) * up, down) * weights[..., None]).sum(1)
    # A few inputs lie on a tie and round the other way.
    assert (actual - expected).norm() < 0.015 * expected.norm()


def check_stacks(dtype, tokens, gate_up, down, experts, hidden_size):
    hidden, norm = torch.randn(tokens, hidden_size, dtype=dtype), Norm(torch.rand(hidden_size) + 0.5, 1e-6)
    routing = route(torch.randn(tokens, experts), min(3, experts), True)
    actual = torch.randn_like(hidden) / 20
    expected = actual.to(torch.float32, copy=True)
    wide = (stack.float() if torch.is_tensor(stack) else stack for stack in (gate_up, down))
    run_experts(hidden.float(), *wide, *routing, expected, norm)
    twins(run_experts)[1](hidden, gate_up, down, *routing, actual, norm)
    assert_close(actual, expected)


@pytest.mark.parametrize(("tokens", "block"), [(1, 32), (3, 128)])
def test_a_card_without_fp8_widens_the_weights_from_bytes(monkeypatch, dtype, tokens, block):
    ampere = card_of(torch.empty(0).device)._replace(has_fp8=False)
    for module in (fp8_grouped_gemm_triton, weight_tiles_triton):
        monkeypatch.setattr(module, "card_of", lambda _: ampere)
    down = quantise(torch.randn(6 * block, block) / 8, block, block).unflatten(0, (2, -1))
    check_stacks(dtype, tokens, channel_fp8(2, 2 * block, 3 * block), down, 2, 3 * block)


def four_bit_stack(experts, n, k, dtype, kind, group, has_zeros=False):
    """Every group has a scale and a zero of its own, and every row a factor."""
    stack, shape = (
        four_bit.allocate(kind, experts * n, k, group, None, dtype, has_zeros),
        (experts * n, k // group),
    )
    sizes = torch.rand(shape) + 0.2
    scales = {Kind.NVFP4: 100 * sizes, Kind.MXFP4: torch.randint(120, 123, shape)}.get(
        kind, sizes * k**-0.5 / 4
    )
    zeros = torch.randint(5, 11, shape) if has_zeros else None
    factors = (torch.rand(experts * n) + 0.5) * k**-0.5 / 200
    four_bit.fill(stack, torch.randint(16, (experts * n, k), dtype=torch.uint8), scales, zeros, factors)
    return stack.stack(experts)


FOUR_BITS = {  # hidden size, width, and the stacks' format
    "integers by 64 with zeros": (192, 64, (Kind.INT4, 64, True)),
    "integers by 32": (32, 96, (Kind.INT4, 32)),
    "nvfp4": (160, 32, (Kind.NVFP4, 16)),
    "mxfp4": (32, 32, (Kind.MXFP4, 32)),
}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *((name, 5) for name in FOUR_BITS),
        ("integers by 64 with zeros", 1),
        *(pytest.param(name, 1, marks=SLOW) for name in ("integers by 32", "nvfp4", "mxfp4")),
        pytest.param("integers by 64 with zeros", 40, marks=SLOW),
    ],
)
def test_four_bit_experts(name, tokens):
    hidden_size, width, format = FOUR_BITS[name]
    gate_up = four_bit_stack(4, 2 * width, hidden_size, HALF, *format)
    check_stacks(HALF, tokens, gate_up, four_bit_stack(4, hidden_size, width, HALF, *format), 4, hidden_size)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=SLOW), 3])
def test_the_two_projections_may_differ_in_format(dtype, tokens):
    gate_up, down = (
        four_bit_stack(2, 2 * 21, 64, dtype, Kind.INT4, 64),
        torch.randn(2, 64, 21, dtype=dtype) / 5,
    )
    check_stacks(dtype, tokens, gate_up, down, 2, 64)
    down = four_bit_stack(2, 21, 64, dtype, Kind.INT4, 64)
    check_stacks(dtype, tokens, torch.randn(2, 128, 21, dtype=dtype) / 5, down, 2, 21)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 16, 1100])
def test_real_sizes_in_four_bits(tokens):
    gate_up, down = (
        four_bit_stack(128, *size, HALF, Kind.INT4, 128, True) for size in [(1536, 2048), (2048, 768)]
    )
    check_stacks(HALF, tokens, gate_up, down, 128, 2048)


@pytest.mark.parametrize("fused", [False, True], ids=["torch", "fused"])
@pytest.mark.parametrize("shared_size", [32, 48], ids=["in the stack", "separate"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_gated_shared_expert(tokens, shared_size, fused):
    spec = Experts(4, 2, 32, True, shared_size=shared_size, shared_gate=True)
    residual, norm = torch.randn(tokens, 64), Norm(torch.rand(64) + 0.5, 1e-6)
    runtime = Runtime(residual.device, torch.float32, kernels=choose_kernels(fused, fused))
    layer = MixtureOfExperts("mlp", 64, spec, runtime)
    assert (layer.shared is None) == (shared_size == 32)
    stored = {piece.name: torch.randn(piece.shape) / 6 for piece in pieces_of(layer)}
    for weight in weights_of(layer):
        write_weight(weight, lambda piece, _, into: into.copy_(stored[piece.name]))

    def mlp(name):
        gate, up, down = (stored[f"mlp.{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    x = rms_norm(residual, *norm)
    best = (x @ stored["mlp.gate.weight"].T).topk(2)
    shares = torch.zeros(tokens, 4).scatter(1, best.indices, best.values.softmax(1))
    expected = residual + sum(shares[:, index, None] * mlp(f"experts.{index}") for index in range(4))
    expected += (x @ stored["mlp.shared_expert_gate.weight"].T).sigmoid() * mlp("shared_expert")
    assert_close(layer(Normed(residual, norm), residual), expected)
