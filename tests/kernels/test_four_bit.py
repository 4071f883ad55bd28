import re

import pytest
import torch

from minisgl_kernels.elementwise.activation import SILU
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.four_bit.linear import Kind, four_bit_linear, invariant_four_bit_linear
from minisgl_kernels.gemm.four_bit.tiling import GemvTiling, Tiling
from minisgl_kernels.gemm.linear import linear
from tests.kernels.twins import assert_close, twins

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
FORMATS = {
    "awq": (Kind.INT4, 128, HALF, True),
    "other-scales": (Kind.INT4, 64, torch.float16 if ON_GPU else torch.bfloat16, False),
    "float32-scales": (Kind.INT4, 32, torch.float32, True),
    "nvfp4": (Kind.NVFP4, 16, None, False),
    "mxfp4": (Kind.MXFP4, 32, None, False),
}


def random_weight(n, k, kind, group, scale_dtype, has_zeros):
    """A packed matrix, and its weights computed without the layout."""
    codes, shape = torch.randint(16, (n, k), dtype=torch.uint8), (n, k // group)
    zeros = torch.randint(17, shape) if has_zeros else None
    values, factors = torch.tensor(E2M1)[codes.long()], None
    if kind is Kind.INT4:
        stored = ((torch.rand(shape) - 0.3) * k**-0.5 / 2).to(scale_dtype)
        values = codes - (zeros.repeat_interleave(group, 1) if has_zeros else torch.tensor(8)).float()
        scales = stored.float()
    elif kind is Kind.NVFP4:
        stored = torch.randint(127, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
        factors = (0.5 + torch.rand(n)) * k**-0.5 / 300
        scales = stored.float() * factors[:, None]
    else:
        stored = torch.randint(117, 123, shape, dtype=torch.uint8)
        scales = 2.0 ** (stored.float() - 127)
    weight = four_bit.allocate(kind, n, k, group, None, scale_dtype, has_zeros)
    four_bit.fill(weight, codes, stored, zeros, factors)
    return weight, values * scales.repeat_interleave(group, 1)


def check(gemm, name, rows, n, k, dtype, gated=False, plain=False):
    """Compare with a GEMM of floats: with the whole epilogue, or plainly into float32."""
    weight, floats = random_weight(n, k, *FORMATS[name])
    inputs, before = torch.randn(rows, k, dtype=dtype), torch.randn(rows, n // (1 + gated), dtype=dtype)
    if plain:
        actual = gemm(inputs, weight, None, Epilogue(out=torch.empty(rows, n)))
        assert actual.dtype == torch.float32
        assert_close(actual.to(dtype), inputs.float() @ floats.T)
        return
    bias, gain = torch.randn(n, dtype=dtype), torch.randn(k, dtype=dtype)
    actual = gemm(
        inputs, weight, bias, Epilogue(Norm(gain, 1e-5), SILU if gated else None, before.clone(), True)
    )
    epilogue = Epilogue(Norm(gain.float(), 1e-5), SILU if gated else None, before.float().clone(), True)
    assert_close(actual, linear(inputs.float(), floats, bias.float(), epilogue))


@pytest.mark.parametrize("name", FORMATS)
def test_a_stack_and_its_views_hold_what_was_packed(name):
    weight, floats = random_weight(6, 384 if name == "awq" else 192, *FORMATS[name])
    assert torch.equal(four_bit.dequantise(weight, torch.float32), floats)
    view = weight.stack(2).split([1, 2])[1].expert(1)
    assert torch.equal(four_bit.dequantise(view, torch.float32), floats[4:])


@pytest.mark.parametrize("k", [96, 576, 256])
def test_a_whole_row_can_share_a_scale(k):
    weight, floats = random_weight(3, k, Kind.INT4, k, torch.float16, False)
    assert torch.equal(four_bit.dequantise(weight, torch.float32), floats)


@pytest.mark.parametrize(
    ("kind", "k", "group"), [(Kind.INT4, 576, 128), (Kind.INT4, 64, 16), (Kind.NVFP4, 48, 16)]
)
def test_groups_that_the_kernels_cant_take_are_refused(kind, k, group):
    with pytest.raises(ValueError, match=f"rows of {k} .* groups of {group}"):
        four_bit.allocate(kind, 4, k, group)


def test_the_pytorch_gemm_works_in_slices(monkeypatch):
    monkeypatch.setattr(four_bit, "_SLICE", 4 * 128)
    check(four_bit_linear, "awq", 3, 10, 128, torch.float32, gated=True)


@pytest.mark.parametrize("name", FORMATS)
def test_widening_rounds_each_weight_about_once(name, dtype):
    from minisgl_kernels.gemm.four_bit.linear_triton import widen

    weight, floats = random_weight(19, {"awq": 384, "other-scales": 192}.get(name, 160), *FORMATS[name])
    wide = widen(weight, torch.empty_like(floats, dtype=dtype))
    torch.testing.assert_close(wide.float(), floats, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "rows", "n", "k", "options"),
    [
        ("awq", 1, 20, 1152, {"gated": True}),
        ("other-scales", 1, 9, 576, {"plain": True}),
        ("nvfp4", 1, 20, 96, {"gated": True}),
        ("mxfp4", 5, 37, 544, {"plain": True}),
        ("float32-scales", 20, 37, 160, {}),
        *[("awq", rows, 4096, 4096, {}) for rows in (1, 16, 30, 60, 120, 250, 1001)] * ON_GPU,
    ],
)
def test_four_bit_gemms(name, rows, n, k, options):
    check(twins(four_bit_linear)[1], name, rows, n, k, HALF, **options)


def test_float32_inputs():
    check(twins(four_bit_linear)[1], "awq", 1, 20, 256, torch.float32)


@pytest.mark.parametrize("name", ["awq", "nvfp4"])
def test_split_k_among_programs(name):
    from minisgl_kernels.gemm.four_bit.linear_triton import launch

    tiling = Tiling(32, 64, 128, 3, splits=2, tma=True)
    check(lambda *arguments: launch(*arguments, tiling), name, 35, 72, 256, HALF, gated=True)


def test_one_rows_outlier_costs_the_other_groups_no_precision():
    from minisgl_kernels.gemm.four_bit.gemv_triton import gemv

    weight, floats = random_weight(8, 256, *FORMATS["awq"])
    weight.scales[:, 0], floats[:, :128] = 0, 0
    inputs = torch.randn(1, 256, dtype=HALF) / 100
    inputs[0, 5], inputs[0, 192:] = 60000, 0
    assert_close(gemv(inputs, weight, None, Epilogue(), GemvTiling(8, 1)), inputs.float() @ floats.T)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_rows_nan_reaches_every_output():
    weight, inputs = random_weight(8, 256, *FORMATS["awq"])[0], torch.randn(1, 256, dtype=HALF)
    inputs[0, 77] = torch.nan
    assert twins(four_bit_linear)[1](inputs, weight, None, Epilogue()).isnan().all()


@pytest.mark.parametrize("n", [40, 300])
def test_many_rows_widen_the_weight_in_slices(n, monkeypatch):
    from minisgl_kernels.gemm.four_bit.linear_triton import by_cublas

    monkeypatch.setattr(four_bit, "_WORKSPACE", 1)
    assert four_bit.workspace_bytes(n, 128, HALF) == min(n, 256) * 128 * 2
    check(by_cublas, "awq", 3, n, 128, HALF, gated=True)


@pytest.mark.parametrize("gemm", [0, 1], ids=["pytorch", "triton"])
def test_an_invariant_row_has_the_same_bits_in_any_batch(gemm):
    gemm = twins(invariant_four_bit_linear)[gemm]
    (weight, floats), inputs = random_weight(24, 256, *FORMATS["awq"]), torch.randn(70, 256, dtype=HALF)
    together = gemm(inputs, weight, None, Epilogue())
    assert_close(together, inputs.float() @ floats.T)
    assert torch.equal(gemm(inputs[67:68], weight, None, Epilogue()), together[67:68])


def run_assembly(text, words):
    """Emulate the few PTX instructions that the widening uses."""
    registers = {"$1": words}
    operations = {
        "shl": lambda a, b: a << b & 0xFFFFFFFF,
        "shr": lambda a, b: a >> b,
        "and": lambda a, b: a & b,
        "lop3": lambda a, b, c, table: {0xF0 & 0xCC | 0xAA: a & b | c}[table],
    }
    for name, operands in re.findall(r"(\w+)\.b32 ([^;]+);", text):
        into, *sources = operands.split(", ")
        registers[into] = operations[name](*(registers[s] if s in registers else int(s, 0) for s in sources))
    return registers["$0"]


@pytest.mark.parametrize("integers", [True, False])
@pytest.mark.parametrize(("half", "offset", "short"), [(torch.bfloat16, 128, 126), (torch.float16, 1024, 14)])
def test_the_assembly_widens_every_word(integers, half, offset, short):
    from minisgl_kernels.gemm.four_bit.tiles_triton import plane_assembly

    words = torch.stack([torch.arange(2**16), torch.randperm(2**16)], 1)
    for plane in range(4):
        text = plane_assembly(plane, integers, half == torch.bfloat16)
        pairs = run_assembly(text, words[:, 0] | words[:, 1] << 16)
        floats, codes = pairs[:, None].view(half)[:, :2].double(), words >> 4 * plane & 15
        if integers:
            assert torch.equal(floats - offset, codes.double())
        else:
            assert torch.equal(floats * 2.0**short, torch.tensor(E2M1).double()[codes])
