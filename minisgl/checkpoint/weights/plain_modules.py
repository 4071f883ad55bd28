"""Fills a module that transformers built, such as a vision tower, from a checkpoint's tensors."""

import re
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from minisgl.checkpoint.identity import check_unchanged
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.layers.weight_format import FLOAT_TYPES, FLOATS
from minisgl.layers.weights import Runtime
from minisgl_kernels.gemm.epilogue import Epilogue

# What differs between versions of transformers, and between a model and one that wraps it.
_WRAPPERS = re.compile(r"^(model|bert|roberta)\.|(?<=vision_tower\.)vision_model\.")


def module_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def check_module(module: nn.Module, files: WeightFiles) -> dict[str, str]:
    """Returns the stored name of each of the module's tensors. Refuses one that is missing or doesn't fit."""
    stored = {_bare(name): name for name in files.headers}
    names = {}
    for name, tensor in module.state_dict().items():
        if not (found := stored.get(_bare(name))):
            raise StartupError(f"the checkpoint in {files.folder} lacks the tensor {name}")
        dtype, shape = files.headers[found]
        if dtype not in FLOAT_TYPES or shape != tensor.shape:
            raise StartupError(
                f"{found} in {files.paths[found]} is {dtype} {list(shape)}, "
                f"but the config calls for floats of shape {list(tensor.shape)}"
            )
        names[name] = found
    return names


def load_module(module: nn.Module, files: WeightFiles | None, runtime: Runtime) -> None:
    """Copies the module's weights from the files, or without files draws them at random."""
    tensors = module.state_dict()
    if files:
        for name, stored in check_module(module, files).items():
            tensors[name].copy_(files.read_stored(stored))
        files.release()
        check_unchanged(files.checkpoint)
    else:
        _randomise(tensors)
    tensors.clear()
    if runtime.linear_floats != FLOATS:
        for name in [name for name, part in module.named_modules() if type(part) is nn.Linear]:
            module.set_submodule(name, _PrepackedLinear(module.get_submodule(name), runtime))


class _PrepackedLinear(nn.Module):
    """An `nn.Linear` in the layout of a CPU's quickest GEMM, as our own layers have it."""

    def __init__(self, linear: Any, runtime: Runtime) -> None:
        super().__init__()
        self.weight, self.bias = runtime.linear_floats.repack(linear.weight.data), linear.bias
        self.gemm = runtime.linear_floats.gemm(runtime.kernels)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self.gemm(inputs.reshape(-1, inputs.shape[-1]), self.weight, self.bias, Epilogue())
        return rows.view(*inputs.shape[:-1], -1)


def _randomise(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dim():  # the others are bounds for clamping, which start open
            generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            tensor.normal_(float(tensor.dim() == 1 and not name.endswith("bias")), 0.02, generator=generator)


def _bare(name: str) -> str:
    """One spelling for a tensor's name. Early BERTs call a norm's weight and bias gamma and beta."""
    name = _WRAPPERS.sub("", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
