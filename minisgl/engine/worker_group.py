"""The executor for workers in processes of their own. It talks to rank 0, which passes each plan on."""

import dataclasses
import itertools
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from minisgl.child import Child, describe, stop_children
from minisgl.config import Config
from minisgl.console import waiting_for
from minisgl.core.changes import Applied, WorkerChange
from minisgl.core.model_spec import Checkpoint
from minisgl.core.plan import Capacity, Marker, Masks, StepPlan, StepResult, WorkersReady
from minisgl.engine.launch import launch_here, launch_on_ray
from minisgl.transport import Inbox, Outbox, Watch, make_socket_folder

_POLL_SECONDS = 0.1


class WorkerGroup:
    """Starts the ranks, and ends them together. Any wait ends with an error once one of them has died."""

    ready: WorkersReady

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        server_folder: str | None = None,
        inbox: Inbox | None = None,
    ) -> None:
        """A message in `inbox` ends a `wait` early."""
        self.children: list[Child] = []
        with ExitStack() as cleanup:
            # A folder for each group, so that nothing from a dead one can reach its successor.
            folder = make_socket_folder(server_folder)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.callback(stop_children, self.children)
            if config.executor == "ray":
                self.children.append(launch_on_ray(config, checkpoint, folder))
            else:
                self.children.extend(launch_here(config, checkpoint, folder, lead_groups=not server_folder))
            self._plans = cleanup.enter_context(closing(Outbox(folder, "worker-0")))
            self._results = cleanup.enter_context(
                closing(Inbox(folder, "results", WorkersReady | StepResult | Marker | Applied))
            )
            self.close = cleanup.pop_all().close
        self._child_of_fd = {child.connection.fileno(): child for child in self.children}
        self._watch = Watch([self._results, *([inbox] if inbox else []), *self._child_of_fd])
        self._has_message = self._spins = False
        self._num_in_flight = 0
        self._marker_ids = itertools.count()

    def wait(self, seconds: float | None) -> bool:
        """Whether the workers have something to say."""
        readable = self._watch.readable(0 if self._spins and seconds is not None else seconds)
        for source in readable:
            if isinstance(source, int):
                raise self._child_of_fd[source].cause_of_death()
        self._has_message = self._results in readable
        return self._has_message

    def wait_until_ready(self) -> None:
        try:
            with waiting_for(f"{describe(self.children)} to load the model"):
                self.ready = self._receive()
        except BaseException:
            self.close()
            raise

    @property
    def capacity(self) -> Capacity:
        return self.ready.capacity

    def submit(self, plan: StepPlan) -> None:
        self._plans.send(plan)
        self._num_in_flight += 1
        # Masks must make their round trip within one forward pass, which on a GPU allows no sleep.
        self._spins = plan.awaits_masks and self.ready.chosen_flags["device"] == "cuda"

    def submit_masks(self, masks: Masks) -> None:
        self._plans.send(masks)

    def collect(self) -> StepResult:
        result: StepResult = self._receive()
        self._num_in_flight -= 1
        self._spins &= self._num_in_flight > 0
        return result

    def apply(self, change: WorkerChange, while_waiting: Callable[[], None] = lambda: None) -> Applied:
        """Loading may take minutes, in which `while_waiting` is called often."""
        self._plans.send(change)
        while not self.wait(_POLL_SECONDS):
            while_waiting()
        applied: Applied = self._receive()
        return applied

    def drain(self) -> None:
        # No count of plans in flight could be trusted after a Ctrl-C.
        self._plans.send(marker := Marker(next(self._marker_ids)))
        while self._receive() != marker:
            pass
        self._num_in_flight = 0

    def _receive(self) -> Any:
        while not self._has_message:
            self.wait(None)
        self._has_message = False
        return self._results.receive()


def with_pools_of(capacity: Capacity, config: Config) -> Config:
    """The flags that give new workers the same pages and state blocks, however much memory is free now."""
    pages, states = capacity.num_pages, capacity.num_states or None
    return dataclasses.replace(config, num_pages=pages, page_size=capacity.page_size, num_states=states)
