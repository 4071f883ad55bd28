"""Compiles Triton kernels on all cores. Left alone, Triton compiles each at its first launch, in turn."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode

_MAX_THREADS = 16  # more would only wait for the GIL


@contextmanager
def compile_only() -> Iterator[None]:
    """In this block, a launch queues its kernel for compilation, and runs nothing. Its end waits for them.

    The block's results mean nothing. A kernel that can't be compiled raises its error when it is launched.
    """
    launcher_of, thread, kernels = triton.JITFunction.__getitem__, threading.get_ident(), {}

    def compiler_of(function: Any, grid: Any) -> Callable[..., None]:
        def queue(*args: Any, **options: Any) -> None:
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            kernels[id(kernel)] = kernel

        return queue if threading.get_ident() == thread else launcher_of(function, grid)

    def build_launcher(future: Any) -> None:
        """Fills Triton's cache on disk. Threads that load launchers at once can get each other's."""
        kernel = future.result()
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        with (
            triton.AsyncCompileMode(pool, ignore_errors=True),
            mock.patch.object(triton.JITFunction, "__getitem__", compiler_of),
            _ZeroedOutputs(),
        ):
            yield
        pool.map(build_launcher, [one for one in kernels.values() if isinstance(one, triton.FutureKernel)])


class _ZeroedOutputs(TorchFunctionMode):
    """PyTorch's operations still run, and may take what a kernel should have written for indices."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if func in (torch.empty, torch.empty_like, torch.Tensor.new_empty) else result
