"""The log line that says how the engine is doing."""

import copy
import logging
import time

from minisgl.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5


class StatusLog:
    """A line every few seconds while there is work, and one more when it has ended."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.since = time.monotonic()
        self.before = copy.copy(scheduler.totals)
        self.was_idle = True

    def tick(self) -> None:
        scheduler, seconds = self.scheduler, time.monotonic() - self.since
        if seconds < INTERVAL_SECONDS:
            return
        totals, before, capacity = scheduler.totals, self.before, scheduler.capacity
        if totals != before or not (self.was_idle and scheduler.is_idle):
            logger.info(
                "running %d, waiting %d, %.1f tokens/s out, %.1f in, cache hit rate %.0f%%, "
                "KV in use %d of %d tokens, preemptions %d",
                len(scheduler.running),
                len(scheduler.waiting),
                (totals.output_tokens - before.output_tokens) / seconds,
                (totals.prompt_tokens - before.prompt_tokens) / seconds,
                100 * totals.cached_tokens / max(1, totals.prompt_tokens),
                (capacity.num_pages - scheduler.pool.num_available) * capacity.page_size,
                capacity.num_pages * capacity.page_size,
                totals.preemptions,
            )
        self.since += seconds
        self.before, self.was_idle = copy.copy(totals), scheduler.is_idle
