"""A CPU's stand-in for CUDA graphs. Half of a small decode step would go to Python, between the kernels.

The first step of each size runs as usual, while its calls to PyTorch and to the compiled kernels are noted.
Later ones make just those calls again, on the same tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minisgl.worker.forward_pass import ForwardPass
from minisgl.worker.graphs import Replay, StepGraph, StepGraphs
from minisgl.worker.layout import StepSize
from minisgl.worker.sampler import Sampler

# A recording keeps all its activations. With more rows, Python's share is small anyway.
_MAX_ROWS, _MAX_RECORDINGS = 16, 8
_ALLOCATIONS = frozenset({"empty", "empty_like", "new_empty"})
_READS = frozenset({"tolist", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__"})


class RecordedSteps(StepGraphs):
    def __init__(self, forward_pass: ForwardPass, sampler: Sampler) -> None:
        super().__init__(forward_pass, sampler, [])

        @functools.lru_cache(_MAX_RECORDINGS)
        def of_size(size: StepSize) -> StepGraph:
            graph = StepGraph(forward_pass, sampler, size, Recording)
            graph.draw = None  # it would always look for top-k's and top-p's cutoffs
            return graph

        self._of_size = of_size

    def find(self, size: StepSize) -> StepGraph | None:
        fits = not size.prefills and size.decodes <= _MAX_ROWS
        return self._of_size(size._replace(shares_prefixes=False)) if fits else None

    def forget_weights(self) -> None:
        self._of_size.cache_clear()


class Recording(TorchFunctionMode):
    """Runs a function once, and from then on replays its calls. Should it read a tensor's values into Python,
    which calls it makes may depend on them, and so it is run every time.
    """

    def __init__(self, function: Replay) -> None:
        super().__init__()
        self.function, self.calls = function, list[Callable[[], object]]()
        self.is_complete = self.reads_values = False

    def __call__(self) -> None:
        if self.reads_values:
            self.function()
        elif self.is_complete:
            for call in self.calls:
                call()
        else:
            self.calls = []
            with self:
                self.function()
            self.is_complete, self.calls = True, [] if self.reads_values else self.calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, name = functools.partial(func, *args, **kwargs or {}), getattr(func, "__name__", "")
        result = call()
        self.reads_values |= name in _READS
        given = {_memory(one) for one in _tensors([*args, *(kwargs or {}).values()])}
        if any(_memory(one) not in given for one in _tensors(result)):
            if name not in _ALLOCATIONS:
                self.calls.append(functools.partial(_refill, _tensors(result), call))
        elif result is None or (_tensors(result) and (name.endswith("_") or "out" in (kwargs or {}))):
            self.calls.append(call)  # it works in place. What is left out only makes a view, or gets a shape
        return result


def _refill(recorded: list[Tensor], call: Callable[[], Any]) -> None:
    for old, new in zip(recorded, _tensors(call()), strict=True):
        old.copy_(new)


def _tensors(values: Any) -> list[Tensor]:
    return [
        one for one in (values if isinstance(values, list | tuple) else [values]) if isinstance(one, Tensor)
    ]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
