"""What the CPU's compiled kernels share. Numba compiles them for the processor at hand, and caches them.

NumPy has no bfloat16, so a kernel gets those as int16, and goes through `widen` and `narrow`.
The cache notices only changes to a kernel's own file: after one here, delete the `__pycache__` folders.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic, overload
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS = {"cache": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_LAUNCH = threading.Lock()  # where Numba finds no OpenMP, two launches at once would abort the process
_TAYLOR = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
_LOG2_E = np.float32(math.log2(math.e))
NOTHING = np.empty(0, np.float32)  # for an absent argument: None would be another signature to compile

jit = numba.njit(**_OPTIONS)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles a function that Python launches. Its first argument, PyTorch's count of threads, is filled in.

    A `TorchFunctionMode` sees a launch as it sees PyTorch's own calls, and so can record it.
    """
    compiled, wanted = (
        numba.njit(parallel="prange" in function.__code__.co_names, **_OPTIONS)(function),
        torch.get_num_threads(),
    )
    numba.get_num_threads()  # starts Numba's pool, which changes the count that it shares with PyTorch
    torch.set_num_threads(wanted)
    caller = threading.local()  # Numba keeps its count by thread, and is slow to set it

    def run(*args: Any) -> None:
        with _LAUNCH:
            compiled(*args)

    def launch(*args: Any) -> None:
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if getattr(caller, "threads", 0) != threads:
            numba.set_num_threads(threads)
            caller.threads = threads
        if has_torch_function_unary(None):
            handle_torch_function(run, (), threads, *args)
        else:
            run(threads, *args)

    return launch


def array(tensor: Tensor) -> np.ndarray:
    """The same memory, for a kernel."""
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def floats(tensor: Tensor | None) -> np.ndarray:
    """A small optional argument, in float32."""
    return NOTHING if tensor is None else tensor.float().numpy()


@intrinsic
def _float_of_bits(context: Any, bits: Any) -> Any:
    return types.float32(types.int32), _bitcast


@intrinsic
def _bits_of_float(context: Any, number: Any) -> Any:
    return types.int32(types.float32), _bitcast


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


def widen(number: Any) -> Any:
    """In a kernel: the float32 that an element of an `array` stands for."""


def narrow(number: Any, like: np.ndarray) -> Any:
    """In a kernel: a float32, rounded for storing in the array `like`."""


@overload(widen)
def _widen(number):  # type: ignore[no-untyped-def]
    if number == types.int16:
        return lambda number: _float_of_bits(np.int32(np.int32(number) << 16))
    return lambda number: number


@overload(narrow)
def _narrow(number, like):  # type: ignore[no-untyped-def]
    def to_nearest_even(number, like):  # type: ignore[no-untyped-def]
        bits = _bits_of_float(number)
        return np.int16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if number == number else 0x7FC0)

    return to_nearest_even if like.dtype == types.int16 else lambda number, like: number


@jit
def exp(x: np.float32) -> np.float32:
    """e^x, between 2^-126 and 2^126. Unlike the C library's, a loop of these vectorises."""
    power, limit = x * _LOG2_E, np.float32(126)
    power = -limit if power < -limit else limit if power > limit else power
    whole, total = np.floor(power + np.float32(0.5)), np.float32(0)
    for coefficient in _TAYLOR:
        total = total * (power - whole) + coefficient
    return total * _float_of_bits(np.int32(np.int32(whole) + 127 << 23))


@jit
def normalise(row: np.ndarray, gains: np.ndarray, eps: float) -> None:
    """An RMS norm of float32 numbers, in place."""
    squares = np.float32(0)
    for i in range(len(row)):
        squares += row[i] * row[i]
    factor = np.float32(1 / math.sqrt(squares / len(row) + eps))
    for i in range(len(row)):
        row[i] *= factor * gains[i]
