"""Fills a module that transformers built, such as a vision tower, from a checkpoint's tensors."""

import re
import zlib

import torch
from torch import nn

from minisgl.checkpoint.identity import check_unchanged
from minisgl.checkpoint.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.layers.weight_format import FLOAT_TYPES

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


def load_module(module: nn.Module, files: WeightFiles | None) -> None:
    """Copies the module's weights from the files, or without files draws them at random."""
    tensors = module.state_dict()
    if not files:
        for name, tensor in tensors.items():
            if tensor.dim():  # the others are bounds for clamping, which start open
                generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
                mean = float(tensor.dim() == 1 and not name.endswith("bias"))
                tensor.normal_(mean, 0.02, generator=generator)
        return
    for name, stored in check_module(module, files).items():
        tensors[name].copy_(files.read_stored(stored))
    files.release()
    check_unchanged(files.checkpoint)


def _bare(name: str) -> str:
    """One spelling for a tensor's name. Early BERTs call a norm's weight and bias gamma and beta."""
    name = _WRAPPERS.sub("", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
