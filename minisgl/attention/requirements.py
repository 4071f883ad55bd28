"""Checks that a library backend can run here. Each failure is an error that says what to do."""

import importlib
from collections.abc import Container
from types import ModuleType
from typing import NoReturn

import torch

from minisgl.attention.backend import AttentionShape
from minisgl.core import StartupError
from minisgl.core.errors import one_line


class UnsupportedLayers(Exception):
    """A library can't run layers of this shape, so Triton must. The message says why."""


def refuse(backend: str, reason: str) -> NoReturn:
    raise StartupError(f"--attention-backend {backend} {reason}; auto runs everywhere")


def card_generation(shape: AttentionShape) -> int:
    """The major compute capability: 8 for Ampere and Ada, 9 for Hopper, 10 and 12 for Blackwell."""
    return torch.cuda.get_device_capability(shape.device)[0]


def require_shape(backend: str, shape: AttentionShape, head_dims: Container[int], described: str) -> None:
    if shape.dtype not in (torch.float16, torch.bfloat16):
        refuse(backend, f"needs --dtype float16 or bfloat16, not {str(shape.dtype).removeprefix('torch.')}")
    if card_generation(shape) < 8:
        refuse(backend, "needs an Ampere GPU or a newer one")
    if shape.sinks:
        raise UnsupportedLayers("they have attention sinks")
    if shape.head_dim not in head_dims:
        raise UnsupportedLayers(f"their head size is {shape.head_dim}, and it needs {described}")


def require_flashinfer(backend: str) -> ModuleType:
    try:
        return importlib.import_module("flashinfer")
    except (ImportError, OSError, RuntimeError) as error:  # it checks its own installation on import
        refuse(backend, f"needs FlashInfer ({one_line(error)}): run `pip install flashinfer-python`")
