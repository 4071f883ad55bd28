"""How the engine is doing: messages for the frontend, and a line for the log."""

import copy
import logging
import time

from minisgl.core.messages import Started, Status
from minisgl.engine.worker_group import WorkerGroup
from minisgl.scheduler.scheduler import Scheduler
from minisgl.transport import Outbox

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5
_MESSAGE_SECONDS = 0.2


class StatusReport:
    def __init__(self, scheduler: Scheduler, frontend: Outbox, log: bool) -> None:
        self.scheduler, self.frontend, self.log = scheduler, frontend, log
        kv_tokens = scheduler.capacity.num_pages * scheduler.capacity.page_size
        self.status = Status(0, 0, 0, kv_tokens, scheduler.totals, 0, False, [], {})
        self.sent = self.logged = time.monotonic()
        self.logged_totals = copy.copy(scheduler.totals)
        self.was_idle = True
        self.announced: set[int] = set()

    def serving(self, workers: WorkerGroup) -> None:
        self.status.recovering, self.status.memory_plan = False, workers.ready.memory_plan
        self.status.chosen_flags = workers.ready.chosen_flags
        self.status.worker_pids = [child.process.pid for child in workers.children]
        self._send()

    def recovering(self) -> None:
        self.status.recovering, self.status.worker_pids = True, []
        self.status.worker_restarts += 1
        self._send()

    def changed(self, outage: str) -> None:
        if outage:
            logger.error("Requests fail, because %s", outage)
        self.status.outage = outage
        self._send()

    def launched(self) -> None:
        """Tells the frontend, which times the queue, of the requests that the newest plans have taken in."""
        if ids := self.scheduler.running.keys() - self.announced:
            self.frontend.send(Started([*ids]))
            self.announced = set(self.scheduler.running)

    def tick(self) -> None:
        now = time.monotonic()
        if now - self.sent >= _MESSAGE_SECONDS:
            self._send()
            if self.log and now - self.logged >= INTERVAL_SECONDS:
                self._log(now - self.logged)

    def _send(self) -> None:
        status, scheduler, capacity = self.status, self.scheduler, self.scheduler.capacity
        status.num_running, status.num_waiting = len(scheduler.running), len(scheduler.waiting)
        status.kv_tokens_in_use = (
            status.kv_tokens
            - scheduler.cache.pool.num_available * capacity.page_size // len(capacity.windows)
        )
        self.frontend.send(status)
        self.sent = time.monotonic()

    def _log(self, seconds: float) -> None:
        """A line while there is work, and one more when it has ended."""
        status, totals, before = self.status, self.scheduler.totals, self.logged_totals
        proposed = totals.proposed_tokens - before.proposed_tokens
        accepted = totals.accepted_tokens - before.accepted_tokens
        if totals != before or not (self.was_idle and self.scheduler.is_idle):
            logger.info(
                "running %d, waiting %d, %.1f tokens/s out, %.1f in, cache hit rate %.0f%%, "
                "KV in use %d of %d tokens, preemptions %d%s",
                status.num_running,
                status.num_waiting,
                (totals.output_tokens - before.output_tokens) / seconds,
                (totals.prompt_tokens - before.prompt_tokens) / seconds,
                100 * totals.cached_tokens / max(1, totals.prompt_tokens),
                status.kv_tokens_in_use,
                status.kv_tokens,
                totals.preemptions,
                f", accepted {accepted} of {proposed} proposed tokens" if proposed else "",
            )
        self.logged += seconds
        self.logged_totals, self.was_idle = copy.copy(totals), self.scheduler.is_idle
