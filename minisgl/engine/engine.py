"""The one loop, for the server and for `LLM`."""

from collections.abc import Iterable
from typing import Protocol

from msgspec.structs import replace

from minisgl.config import Config, overlap_depth
from minisgl.core.messages import FlushCache, Request, SchedulerCommand, SchedulerEvent
from minisgl.core.plan import Capacity, StepPlan, StepResult
from minisgl.scheduler.scheduler import Scheduler


class Executor(Protocol):
    """Carries plans to a device, and their results back, in order."""

    capacity: Capacity

    def submit(self, plan: StepPlan) -> None: ...

    def collect(self) -> StepResult: ...

    def drain(self) -> None:
        """Discard the results that have not been collected."""


class Engine:
    def __init__(self, config: Config, executor: Executor, streams: bool = True) -> None:
        """Without `streams`, nobody minds a gap between tokens, so every step may be as large as any."""
        self.executor = executor
        capacity = executor.capacity
        if not streams:
            capacity = replace(capacity, max_mixed_step_tokens=capacity.max_prefill_tokens)
        self.scheduler = Scheduler(capacity, reuse_prefixes=config.cache_type == "radix")
        self.depth = overlap_depth()

    def accept(self, inbox: Iterable[SchedulerCommand]) -> list[SchedulerEvent]:
        events: list[SchedulerEvent] = []
        for command in inbox:
            if isinstance(command, Request):
                events.append(self.scheduler.add(command))
            elif isinstance(command, FlushCache):
                self.scheduler.flush_cache()
            elif last := self.scheduler.abort(command.id):
                events.append(last)
        return events

    def step(self) -> list[SchedulerEvent]:
        """At depth 2 the device runs one step while the host handles the last and plans the next."""
        self.launch()
        return self.commit() if self.scheduler.in_flight else []

    def launch(self) -> None:
        """Submit plans until `depth` are in flight."""
        while len(self.scheduler.in_flight) < self.depth and (plan := self.scheduler.plan()):
            self.executor.submit(plan)

    def commit(self) -> list[SchedulerEvent]:
        """Wait for the oldest plan's result."""
        return [*self.scheduler.commit(self.executor.collect())]
