"""The steps that a worker has launched, and whose results the host has yet to read."""

import time
from collections import deque
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class InFlight(Generic[Result]):
    """A queue of results. Each is being copied to pinned memory, and is valid once its event has passed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: deque[tuple[Result, torch.cuda.Event | None]] = deque()

    def __len__(self) -> int:
        return len(self._steps)

    def append(self, result: Result) -> None:
        on_gpu = self._device.type == "cuda"
        self._steps.append(
            (result, torch.cuda.current_stream(self._device).record_event() if on_gpu else None)
        )

    def has_result(self) -> bool:
        """Whether `pop` would return at once."""
        return bool(self._steps) and ((event := self._steps[0][1]) is None or event.query())

    def wait(self, seconds: float) -> bool:
        """Whether a step is in flight, for which `pop` then waits. If none is, it sleeps."""
        if not self._steps:
            time.sleep(seconds)
        return bool(self._steps)

    def pop(self) -> Result:
        """Waits for the oldest result."""
        result, event = self._steps.popleft()
        if event is not None:
            event.synchronize()
        return result

    def drain(self) -> None:
        while self._steps:
            self.pop()
