"""The executor for a worker in another process."""

from minisgl.core.plan import Capacity, StepPlan, StepResult
from minisgl.transport import Inbox, Outbox


class RemoteExecutor:
    def __init__(self, socket_folder: str) -> None:
        """Waits until the worker is ready."""
        self.plans = Outbox(socket_folder, "worker-0")
        self.results = Inbox(socket_folder, "results", Capacity | StepResult)
        self.capacity: Capacity = self.results.receive()
        self.num_in_flight = 0

    def submit(self, plan: StepPlan) -> None:
        self.plans.send(plan)
        self.num_in_flight += 1

    def collect(self) -> StepResult:
        result: StepResult = self.results.receive()
        self.num_in_flight -= 1
        return result

    def drain(self) -> None:
        while self.num_in_flight:
            self.collect()
