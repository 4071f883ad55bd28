"""The engine's loop, which `LLM` and the server both drive by calling `Engine.step`."""

from collections.abc import Iterable
from typing import Protocol

from msgspec.structs import replace

from minisgl.config import Config, overlap_depth
from minisgl.core.changes import Applied, WorkerChange
from minisgl.core.messages import (
    Failed,
    FlushCache,
    Rejected,
    Request,
    SchedulerCommand,
    SchedulerEvent,
    Vocabulary,
)
from minisgl.core.plan import Capacity, Masks, StepPlan, StepResult
from minisgl.engine.constraints import Constraints
from minisgl.engine.control import Control
from minisgl.engine.grammars import Grammars
from minisgl.scheduler.scheduler import Scheduler
from minisgl.speculation.speculation import Speculation

_POLL_SECONDS, _POLL_SECONDS_WHILE_COMPILING = 0.1, 0.001


class Executor(Protocol):
    """Carries plans to a device, and their results back, in order."""

    @property
    def capacity(self) -> Capacity: ...

    def submit(self, plan: StepPlan) -> None: ...

    def submit_masks(self, masks: Masks) -> None:
        """Follows a plan that awaits masks, before any other plan."""

    def wait(self, seconds: float) -> bool:
        """Whether a result is there to collect, after waiting up to so long for one."""

    def collect(self) -> StepResult: ...

    def apply(self, change: WorkerChange) -> Applied:
        """Changes the weights or adapters, with no plan in flight."""

    def drain(self) -> None:
        """Discard the results that have not been collected."""


class Engine:
    """Joins the scheduler to an executor, with the masks of constrained requests and with speculation."""

    def __init__(
        self, config: Config, executor: Executor, grammars: Grammars | None = None, streams: bool = True
    ) -> None:
        """`streams=False` is for offline use: token gaps don't matter, so any step may be full."""
        self.executor = executor
        capacity = executor.capacity
        if not streams:
            capacity = replace(capacity, max_mixed_step_tokens=capacity.max_prefill_tokens)
        self.scheduler = Scheduler(capacity, reuse_prefixes=config.cache_type == "radix")
        self.grammars = grammars or Grammars(lambda: Vocabulary(None, 0, []))
        self.constraints = Constraints(self.grammars)
        algorithm = config.speculative_algorithm
        self.speculation = Speculation(algorithm, capacity) if algorithm else None
        self.control = Control()
        self.is_held = False  # it plans nothing, but takes requests and finishes the plans in flight
        self.depth = overlap_depth()  # plans that may be in flight
        self.num_steps_done = 0
        self._owes_masks = False  # the newest plan awaits masks that have not been sent

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self.grammars.compiling

    def accept(self, inbox: Iterable[SchedulerCommand]) -> list[SchedulerEvent]:
        """Takes commands between steps. Also queues earlier requests whose grammars have compiled since."""
        events: list[SchedulerEvent] = []
        for command in inbox:
            if isinstance(command, FlushCache):
                self.scheduler.flush_cache()
            elif not isinstance(command, Request):
                self.constraints.forget(command.id)
                events += filter(None, [self.scheduler.abort(command.id)])
            elif command.grammar:
                self.grammars.submit(command, command.grammar)
            else:
                events.append(self._add(command))
        for compiled in self.grammars.compiled() if self.grammars.compiling else ():
            events.append(self._add(compiled) if isinstance(compiled, Request) else compiled)
        self.control.add_version(events)
        return events

    def step(self) -> list[SchedulerEvent]:
        """Submits plans if there is room for any, and else waits briefly for the oldest plan's result.

        Two plans are in flight, so the device runs one while the host commits the last and plans the next.
        Raises EngineError if a worker has died; no event is lost then.
        """
        num_in_flight = len(self.scheduler.in_flight)
        events = self.accept(()) + self._launch()
        if events or len(self.scheduler.in_flight) > num_in_flight:
            return events
        if self.executor.wait(_POLL_SECONDS_WHILE_COMPILING if self.grammars.compiling else _POLL_SECONDS):
            events = self._commit()
            if self.speculation:  # the device may be idle: feed it before the events are handled
                events += self._launch()
        return events

    def crashed(self) -> list[SchedulerEvent]:
        """Call this when the workers have died. Fails a request that is found to kill them."""
        self._owes_masks = False
        self.control.crashed()
        failures = self.scheduler.crashed()
        for failure in failures:
            self.constraints.forget(failure.id)
        return [*failures]

    def _launch(self) -> list[SchedulerEvent]:
        """Submits plans until `depth` are in flight. Returns the failures of grammars that are stuck."""
        events: list[SchedulerEvent] = []
        scheduler, constraints = self.scheduler, self.constraints
        while len(scheduler.in_flight) < self.depth and not self._owes_masks and (plan := self._plan()):
            plan.awaits_masks = bool(constraints) and any(
                id in constraints for id in self._sampled().values()
            )
            self._owes_masks = plan.awaits_masks
            self.executor.submit(plan)
            events += self._send_masks()
        return events

    def _commit(self) -> list[SchedulerEvent]:
        result = self.executor.collect()
        if self.speculation:
            self.speculation.learn(self.scheduler.in_flight[0], result)
        events = self.scheduler.commit(result)
        self.num_steps_done += 1
        self.control.add_version(events)
        if self.constraints:
            self.constraints.advance(events)
        return [*events, *self._send_masks()]

    def _add(self, request: Request) -> SchedulerEvent:
        event: Request | SchedulerEvent = self.control.resolve_adapter(request)
        if isinstance(event, Request):
            event = self.constraints.add(event) or self.scheduler.add(event)
        if isinstance(event, Rejected):
            self.constraints.forget(request.id)
        return event

    def _plan(self) -> StepPlan | None:
        if self.is_held:
            return None
        if self.speculation:
            return self.speculation.plan(self.scheduler, masked=self.constraints)
        return self.scheduler.plan()

    def _send_masks(self) -> list[Failed]:
        """Sends the newest plan's masks, once all earlier tokens are in. Its forward pass runs meanwhile."""
        if not self._owes_masks or len(self.scheduler.in_flight) > 1:
            return []
        masks, failures = self.constraints.masks(self._sampled())
        self.executor.submit_masks(masks)
        self._owes_masks = False
        for failure in failures:
            self.constraints.forget(failure.id)
            self.scheduler.abort(failure.id)
        return failures

    def _sampled(self) -> dict[int, int]:
        """Maps each sampled row of the newest plan to its request's id."""
        leases = self.scheduler.in_flight[-1].sampled
        return {row: lease.sequence.request.id for row, lease in enumerate(leases) if not lease.released}
