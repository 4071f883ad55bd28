"""Matrices in FP8: quantising and dequantising them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_KERNEL_GROUP = 32  # the tensor cores multiply this many 8-bit numbers at a time


class Quantised(NamedTuple):
    """A matrix [N, K], or a stack of them. Each block of `group_n` x `group_k` numbers shares a scale."""

    values: Tensor  # FP8
    scales: Tensor  # float32, to multiply by
    group_n: int
    group_k: int

    @property
    def by_channel(self) -> bool:
        """Whether each output has one scale for all its inputs. Then `group_k` need not be a power of two."""
        return self.group_n == 1 and self.group_k == self.values.shape[-1]

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "Quantised":
        return self._replace(
            values=self.values.unflatten(dim, sizes), scales=self.scales.unflatten(dim, sizes)
        )


def dequantise(matrix: Tensor | Quantised, dtype: torch.dtype) -> Tensor:
    if not isinstance(matrix, Quantised):
        return matrix
    n, k = matrix.values.shape[-2:]
    scales = matrix.scales.repeat_interleave(matrix.group_n, -2).repeat_interleave(matrix.group_k, -1)
    return (matrix.values.float() * scales[..., :n, :k]).to(dtype)


def dequantised_gemm(inputs: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    """Widen the whole weight to the inputs' type, and multiply."""
    return F.linear(inputs, dequantise(weight, inputs.dtype), bias)


def quantise(matrix: Tensor, group_n: int, group_k: int) -> Quantised:
    """Round a matrix to FP8, with a scale for each block. Blocks at the edges may be partial."""
    n, k = matrix.shape
    padded = F.pad(matrix.float(), (0, -k % group_k, 0, -n % group_n))
    blocks = padded.unflatten(1, (-1, group_k)).unflatten(0, (-1, group_n))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / FP8_MAX
    values = saturate(blocks / scales, FP8).view(padded.shape)[:n, :k]
    return Quantised(values, scales[:, 0, :, 0], group_n, group_k)


def saturate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`, clamping to FP8's range first: PyTorch would turn a number beyond it into NaN."""
    return (tensor.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else tensor).to(dtype)
