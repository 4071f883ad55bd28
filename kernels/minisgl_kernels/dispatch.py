"""Sends a call on GPU tensors to the Triton twin of a PyTorch function."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def runs_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def torch_twin(kernel: Kernel) -> Kernel:
    """Runs on any device."""
    return cast(Kernel, inspect.unwrap(kernel))


@functools.cache
def triton_twin(function: Callable[..., Any]) -> Callable[..., Any]:
    # Imported on first use, because a CPU build of torch comes without triton.
    return getattr(importlib.import_module(f"{function.__module__}_triton"), function.__name__)


def with_triton_twin(function: Kernel) -> Kernel:
    """The first argument's device decides which twin runs."""

    @functools.wraps(function)
    def dispatch(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        chosen = triton_twin(function) if runs_triton(first) else function
        return chosen(first, *args, **kwargs)

    return cast(Kernel, dispatch)
