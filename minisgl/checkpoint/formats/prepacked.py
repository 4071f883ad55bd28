"""Floats for a CPU, rearranged as they load into the layout that its GEMM reads fastest."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minisgl.layers.weight_format import FLOATS, Floats
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.panels import Panels
from minisgl_kernels.selection import Kernels

_TYPICAL_ROWS = 16


@dataclass(frozen=True)
class Prepacked(Floats):
    def repack(self, tensors: Tensor) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(tensors, _TYPICAL_ROWS)
        return packed

    def unpack(self, tensors: Tensor) -> Tensor:
        return tensors.to_dense()

    def gemm(self, kernels: Kernels) -> Gemm:
        return partial(kernels.unfused, _onednn_gemm)


@dataclass(frozen=True)
class InPanels(Floats):
    """For float32 arithmetic. A weight that loses nothing in bfloat16, as most do, is held in that."""

    otherwise: Floats

    def repack(self, tensors: Tensor) -> Any:
        narrow = tensors.bfloat16()
        return Panels.of(narrow) if narrow.equal(tensors) else self.otherwise.repack(tensors)

    def unpack(self, tensors: Any) -> Tensor:
        return tensors.to_dense() if isinstance(tensors, Panels) else self.otherwise.unpack(tensors)

    def randomise(self, into: Tensor, mean: float, std: float, generator: torch.Generator) -> None:
        into.copy_(into.normal_(mean, std, generator=generator).bfloat16())  # as fast as real ones

    def nbytes(self, tensors: Any) -> int:
        return int((tensors.values if isinstance(tensors, Panels) else tensors).nbytes)

    def gemm(self, kernels: Kernels) -> Gemm:
        narrow, wide = kernels.panel_linear, self.otherwise.gemm(kernels)
        return lambda x, weight, *rest: (narrow if isinstance(weight, Panels) else wide)(x, weight, *rest)


def cpu_floats(dtype: torch.dtype, in_panels: bool = False) -> Floats:
    """Choose prepacked floats if this torch and this processor can make them, and else plain ones."""
    if in_panels and dtype == torch.float32:
        return InPanels(cpu_floats(dtype))
    # oneDNN keeps code and scratch memory for each number of rows, by default a thousand kinds: 600 MB.
    for cache_size in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, "64")
    try:
        return Prepacked() if Prepacked().repack(torch.zeros(16, 16, dtype=dtype)).is_mkldnn else FLOATS
    except (AttributeError, RuntimeError):
        return FLOATS


def _onednn_gemm(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result
