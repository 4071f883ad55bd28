"""The executor for workers in other processes. It talks to rank 0, which passes each plan on."""

import itertools
from collections.abc import Sequence
from typing import Any

from minisgl.child import Child
from minisgl.core.plan import Capacity, Marker, StepPlan, StepResult
from minisgl.transport import Inbox, Outbox


class RemoteExecutor:
    def __init__(self, socket_folder: str, watched: Sequence[Child] = ()) -> None:
        """Waits until the workers are ready. Any wait ends with an error if one of `watched` dies."""
        self.watched = {child.lifeline.fileno(): child for child in watched}
        self.plans = Outbox(socket_folder, "worker-0")
        self.results = Inbox(socket_folder, "results", Capacity | StepResult | Marker)
        self.marker_ids = itertools.count()
        self.capacity: Capacity = self._receive()

    def submit(self, plan: StepPlan) -> None:
        self.plans.send(plan)

    def collect(self) -> StepResult:
        result: StepResult = self._receive()
        return result

    def drain(self) -> None:
        # No count of plans in flight could be trusted after a Ctrl-C.
        self.plans.send(marker := Marker(next(self.marker_ids)))
        while self._receive() != marker:
            pass

    def close(self) -> None:
        self.plans.close()
        self.results.close()

    def _receive(self) -> Any:
        if self.watched and (readable := self.results.wait_beside(self.watched)):
            raise self.watched[readable[0]].cause_of_death()
        return self.results.receive()
