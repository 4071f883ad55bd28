"""Matrices of 4-bit weights in the one layout that every 4-bit format is repacked to, and their GEMM.

Along K, each chunk of 64 codes takes 16 words of 16 bits: nibble p of word j is code 16p + j. One mask of two
neighbouring words then gives two neighbouring weights, which is how the tensor cores hold them.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.gemm.epilogue import Epilogue, unfused
from minisgl_kernels.gemm.invariant import invariant_unfused

CHUNK = 64
SCALE_CHUNK = 128  # a row of scales is padded to a multiple of this many weights, and so to 32-bit words
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SLICE = 2**21  # how many weights the PyTorch GEMM widens at a time
_WORKSPACE = 2**27  # and how many the Triton one does


class Kind(enum.Enum):
    INT4 = "int4"  # (code - zero) x scale
    NVFP4 = "nvfp4"  # e2m1 x an e4m3 scale for every 16 x the row's factor
    MXFP4 = "mxfp4"  # e2m1 x 2^(scale - 127), with a uint8 scale for every 32


class FourBit(NamedTuple):
    """A matrix [N, K], or a stack of them [E, N, K]. Every tensor has N, and any E, as leading dimensions."""

    codes: Tensor  # int16 [N, K / 4], with K padded to whole chunks
    table: Tensor  # each row's scales and zeros, padded with zeros; an e4m3 is held as int8
    factors: Tensor | None  # float32 [N, 1], for NVFP4
    kind: Kind
    k: int
    group: int
    has_zeros: bool  # each scale is followed by its zero, from 0 to 15; otherwise an integer's zero is 8

    @property
    def n(self) -> int:
        return self.codes.shape[-2]

    @property
    def scales(self) -> Tensor:
        """View the scales [N, K / group]."""
        numbers = self.table.view(torch.float8_e4m3fn) if self.kind is Kind.NVFP4 else self.table
        return numbers[..., :: 2 if self.has_zeros else 1][..., : self.k // self.group]

    @property
    def zeros(self) -> Tensor | None:
        """View the zeros [N, K / group], which have the scales' type."""
        return self.table[..., 1::2][..., : self.k // self.group] if self.has_zeros else None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[:3] if isinstance(tensor, Tensor)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> "FourBit":
        """Apply `change` to every tensor. It may index or reshape the leading dimensions, or move devices."""
        factors = None if self.factors is None else change(self.factors)
        return self._replace(codes=change(self.codes), table=change(self.table), factors=factors)

    def rows(self, first: int, end: int) -> "FourBit":
        """View some of the rows along N."""
        return self.map(lambda tensor: tensor[..., first:end, :])

    def split(self, sizes: Sequence[int]) -> list["FourBit"]:
        """Split along N into views."""
        return [self.rows(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]

    def stack(self, count: int) -> "FourBit":
        """View a matrix [count x N, K] as a stack [count, N, K]."""
        return self.map(lambda tensor: tensor.unflatten(0, (count, -1)))

    def expert(self, index: int) -> "FourBit":
        """View one matrix of a stack."""
        return self.map(lambda tensor: tensor[index])


def takes(kind: Kind, k: int, group: int) -> bool:
    """Say whether the kernels take rows of K weights in such groups. N can be anything."""
    fits = {Kind.INT4: group > 0 and group % 32 == 0, Kind.NVFP4: group == 16, Kind.MXFP4: group == 32}[kind]
    return fits and k % 32 == 0 and k % group == 0


def allocate(
    kind: Kind,
    n: int,
    k: int,
    group: int,
    device: torch.device | str | None = None,
    scale_dtype: torch.dtype = torch.float16,
    has_zeros: bool = False,
) -> FourBit:
    """Make a matrix to `fill`. The last two arguments are for INT4, whose `group` may be as long as a row."""
    if not takes(kind, k, group):
        raise ValueError(f"rows of {k} {kind.value} weights can't be held in groups of {group}")
    group = math.gcd(group, SCALE_CHUNK)  # a longer group repeats its scale
    has_zeros = kind is Kind.INT4 and (has_zeros or group == SCALE_CHUNK)  # a lone scale is half a word
    scale_dtype = {Kind.NVFP4: torch.int8, Kind.MXFP4: torch.uint8}.get(kind, scale_dtype)
    codes = torch.empty(n, cdiv(k, CHUNK) * CHUNK // 4, dtype=torch.int16, device=device)
    width = cdiv(k, SCALE_CHUNK) * SCALE_CHUNK // group * (2 if has_zeros else 1)
    table = codes.new_zeros(n, width, dtype=scale_dtype)
    factors = codes.new_empty(n, 1, dtype=torch.float32) if kind is Kind.NVFP4 else None
    return FourBit(codes, table, factors, kind, k, group, has_zeros)


def fill(
    into: FourBit,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    factors: Tensor | float | None = None,
) -> None:
    """Pack a matrix in place, from tensors on any device. It needs about 2 bytes a weight meanwhile.

    `codes` is uint8 [N, K], from 0 to 15. `scales` and `zeros` are [N, K / G], for the G given to `allocate`.
    `factors` is one number, or one for each row.
    """
    if zeros is not None and not into.has_zeros:
        raise ValueError("the matrix was allocated without zeros")
    device = into.codes.device
    planes = F.pad(codes.to(device), (0, -into.k % CHUNK)).unflatten(-1, (-1, 4, CHUNK // 4))
    low_and_high = into.codes.view(torch.uint8).unflatten(-1, (-1, CHUNK // 4, 2))
    for byte in range(2):
        low_and_high[..., byte] = planes[..., 2 * byte, :] | planes[..., 2 * byte + 1, :] << 4
    _repeat_into(into.scales, scales)
    if into.zeros is not None:
        _repeat_into(into.zeros, torch.tensor([8]) if zeros is None else zeros)
    if into.factors is not None:
        given = torch.as_tensor(1.0 if factors is None else factors)
        into.factors.copy_(given.reshape(into.factors.shape if given.numel() > 1 else ()))


def _repeat_into(into: Tensor, values: Tensor) -> None:
    into.unflatten(-1, (values.shape[-1], -1)).copy_(values.to(into.device)[..., None])


def unpack(matrix: FourBit) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return uint8 codes [N, K], float32 scales [N, K / group] times the rows' factors, and uint8 zeros."""
    words = matrix.codes.unflatten(-1, (-1, CHUNK // 4))
    planes = torch.stack([(words >> shift & 15).to(torch.uint8) for shift in (0, 4, 8, 12)], -2)
    scales, zeros = matrix.scales.float(), matrix.zeros
    if matrix.kind is Kind.MXFP4:
        scales = torch.exp2(scales - 127)
    if matrix.factors is not None:
        scales = scales * matrix.factors
    return planes.flatten(-3)[..., : matrix.k], scales, None if zeros is None else zeros.to(torch.uint8)


def dequantise(matrix: FourBit, dtype: torch.dtype) -> Tensor:
    """Widen a whole matrix or stack, by way of float32."""
    codes, scales, zeros = unpack(matrix)
    codes = codes.unflatten(-1, (-1, matrix.group))
    if matrix.kind is Kind.INT4:
        values = codes.float() - (8 if zeros is None else zeros[..., None])
    else:
        values = scales.new_tensor([*_FP4, *(-value for value in _FP4)])[codes.int()]
    return values.mul_(scales[..., None]).flatten(-2).to(dtype)


def dequantised_gemm(inputs: Tensor, weight: FourBit, bias: Tensor | None) -> Tensor:
    """Widen a slice of the weight's rows at a time to the inputs' type, and multiply."""
    result, step = inputs.new_empty(len(inputs), weight.n), max(1, _SLICE // weight.k)
    for first in range(0, weight.n, step):
        rows = slice(first, first + step)
        wide = dequantise(weight.rows(first, first + step), inputs.dtype)
        result[:, rows] = F.linear(inputs, wide, None if bias is None else bias[rows])
    return result


def four_bit_linear(inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """`linear` for a 4-bit weight."""
    return unfused(dequantised_gemm, inputs, weight, bias, epilogue)


def invariant_four_bit_linear(
    inputs: Tensor, weight: FourBit, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """The batch-invariant form of `four_bit_linear`."""
    return invariant_unfused(dequantised_gemm, inputs, weight, bias, epilogue)


def workspace_bytes(n: int, k: int, dtype: torch.dtype) -> int:
    """Say how much memory a GEMM with a weight [N, K] takes while it runs, beside its inputs and result."""
    return workspace_rows(n, k) * k * dtype.itemsize


def workspace_rows(n: int, k: int) -> int:
    """Say how many of a weight's rows are widened at a time for cuBLAS."""
    return min(n, max(1, _WORKSPACE // k // 256) * 256)
