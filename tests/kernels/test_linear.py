import pytest
import torch

from minisgl_kernels.elementwise.activation import SILU
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.invariant import invariant_linear
from minisgl_kernels.gemm.linear import linear
from tests.kernels.twins import assert_close, twins

USES = {
    "qkv": {"bias", "norm"},
    "gate and up": {"bias", "norm", "gated"},
    "down": {"out", "accumulate"},
    "down with a bias": {"bias", "out", "accumulate"},
    "down on another rank": {"out"},
    "head": {"norm", "out", "float32"},
}


def check(dtype, rows, n, k, use):
    inputs, weight = (
        3 * torch.randn(rows, k, dtype=dtype),
        torch.randn(n, k, dtype=dtype) * k**-0.5,
    )
    bias, scale = torch.randn(n, dtype=dtype), torch.randn(k, dtype=dtype)
    before = torch.randn(rows, n, dtype=torch.float32 if "float32" in use else dtype)

    def run(twin, convert):
        return twin(
            convert(inputs),
            convert(weight),
            convert(bias) if "bias" in use else None,
            Epilogue(
                Norm(convert(scale), 1e-5) if "norm" in use else None,
                SILU if "gated" in use else None,
                convert(before).clone() if "out" in use else None,
                "accumulate" in use,
            ),
        )

    reference, triton = twins(linear)
    actual = run(triton, lambda tensor: tensor)
    assert actual.dtype == before.dtype
    assert_close(actual.to(dtype), run(reference, torch.Tensor.float))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("rows", [1, 3, 19, 70, 300])
@pytest.mark.parametrize(("n", "k"), [(62, 1100), (150, 72)])
def test_ragged_sizes(dtype, rows, n, k, use):
    check(dtype, rows, n, k, USES[use])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("rows", [1, 16, 40, 128])
@pytest.mark.parametrize(
    ("n", "k", "use"), [(6144, 1024, "gate and up"), (5120, 17408, "down"), (151936, 4096, "head")]
)
def test_real_sizes(rows, n, k, use):
    check(torch.bfloat16, rows, n, k, USES[use])


@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (24576, 1024)] if torch.cuda.is_available() else [(40, 72)]
)
def test_an_invariant_gemm_gives_a_row_the_same_bits_in_every_tiling(dtype, n, k):
    counts = [1, 9, 64, 100, 250, 500, 3000] if torch.cuda.is_available() else [70]  # NumPy has no such order
    inputs, weight = torch.randn(counts[-1], k, dtype=dtype), torch.randn(n, k, dtype=dtype) / 32
    norm = Norm(torch.randn(k, dtype=dtype), 1e-5)
    *others, whole = (
        twins(invariant_linear)[1](inputs[-count:], weight, None, Epilogue(norm, SILU)) for count in counts
    )
    assert all(torch.equal(other, whole[-len(other) :]) for other in others)
    assert_close(
        whole,
        twins(linear)[0](
            inputs.float(), weight.float(), None, Epilogue(Norm(norm.weight.float(), 1e-5), SILU)
        ),
    )
