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

_MAX_ROWS, _MAX_RECORDINGS = 16, 8  # with more rows, Python's share is small anyway
_MAX_BYTES = 2**25  # a recording keeps every tensor that was made, which may be a quantised weight's floats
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
    """Runs a function once, and from then on replays its calls.

    It runs the function every time if that makes too much memory, or reads a tensor's values into Python,
    since its calls may then depend on them.
    """

    def __init__(self, function: Replay) -> None:
        super().__init__()
        self.function, self.calls = function, list[Callable[[], object]]()
        self.is_complete, self.has_given_up, self.nbytes = False, False, 0

    def __call__(self) -> None:
        if self.has_given_up:
            self.function()
        elif self.is_complete:
            for call in self.calls:
                call()
        else:
            self.calls, self.nbytes = [], 0
            with self:
                self.function()
            self.is_complete = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = (call := functools.partial(func, *args, **kwargs))()
        given, returned = {_memory(one) for one in _tensors([*args, *kwargs.values()])}, _tensors(result)
        if any(_memory(one) not in given for one in returned):
            self.nbytes += sum(one.nbytes for one in returned)
            if name not in _ALLOCATIONS:
                self.calls.append(functools.partial(_refill, returned, call))
        elif result is None or (returned and (name.endswith("_") or "out" in kwargs)):
            self.calls.append(call)  # it works in place. What is left out only makes a view, or gets a shape
        if self.has_given_up or name in _READS or self.nbytes > _MAX_BYTES:
            self.has_given_up, self.calls = True, []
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
