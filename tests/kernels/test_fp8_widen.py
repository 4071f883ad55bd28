import pytest
import torch

from minisgl_kernels.card import Card
from minisgl_kernels.gemm.quantised import FP8

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from minisgl_kernels.gemm.fp8.widen_triton import fp8_argument, widen_fp8  # noqa: E402


@triton.jit
def _widen_all(values, out):
    at = tl.arange(0, 256)
    tl.store(out + at, widen_fp8(tl.load(values + at), out.dtype.element_ty))


def test_every_fp8_number_is_widened_exactly_from_its_byte(dtype):
    values, out = torch.arange(256).byte().view(FP8), torch.empty(256, dtype=dtype)
    _widen_all[(1,)](fp8_argument(values, Card(4, False, False, has_fp8=False)), out)
    numbers = ~values.float().isnan()
    assert numbers.sum() == 254
    assert torch.equal(out[numbers], values.to(dtype)[numbers])
