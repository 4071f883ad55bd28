"""The frontend's end of the pipeline: submissions go to a tokenizer, and text comes back."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import EngineError
from minisgl.core.messages import Abort, Admitted, Ready, Status, Submission, TextEvent, TextOutput
from minisgl.core.model_spec import Checkpoint
from minisgl.server.generation import Generation
from minisgl.transport import AsyncInbox, Outbox

_STEPS_AT_ONCE = 32


class EngineClient:
    def __init__(self, config: Config, checkpoint: Checkpoint, socket_folder: str) -> None:
        self.config = config
        self.sampling_defaults: dict[str, Any] = checkpoint.sampling_defaults
        self.max_seq_len = 0  # known once the engine is ready
        self.stopped = asyncio.Event()
        self._stop_reason = ""
        self._started = asyncio.Event()
        self._inbox = AsyncInbox(socket_folder, "frontend", Ready | Status | list[TextEvent])
        self._scheduler = Outbox(socket_folder, "scheduler")
        self._tokenizers = [Outbox(socket_folder, f"tokenizer-{i}") for i in range(config.num_tokenizer or 1)]
        self._next_tokenizer = itertools.cycle(self._tokenizers)
        self._next_id = 0
        self._tracked: dict[int, Generation] = {}

    @property
    def is_serving(self) -> bool:
        return self._started.is_set() and not self.stopped.is_set()

    async def ready(self) -> None:
        """Waits while the model loads. Raises EngineError once the engine has stopped."""
        await self._started.wait()
        if self.stopped.is_set():
            raise EngineError(self._stop_reason)

    @asynccontextmanager
    async def generate(self, submissions: list[Submission]) -> AsyncIterator[Generation]:
        """Enters once all prompts are admitted. Whatever still runs when the block is left is aborted."""
        await self.ready()
        ids = range(self._next_id, self._next_id + sum(submission.params.n for submission in submissions))
        self._next_id = ids.stop
        generation, unused = Generation(ids), iter(ids)
        self._tracked |= dict.fromkeys(ids, generation)
        try:
            for submission in submissions:
                choices = list(itertools.islice(unused, submission.params.n))
                next(self._next_tokenizer).send(replace(submission, ids=choices))
            await generation.admitted()
            yield generation
        finally:
            self._abort([id for id in ids if self._tracked.pop(id, None)])

    async def receive_forever(self) -> None:
        for _ in range(len(self._tokenizers) + 2):  # with the detokenizer and the scheduler
            while not isinstance(ready := await self._inbox.receive(), Ready):
                pass
            self.max_seq_len = ready.max_seq_len or self.max_seq_len
        self._started.set()
        while True:
            # When we fall behind, a stream gets several steps' tokens in one write, and so we catch up.
            for events in await self._inbox.receive_waiting(_STEPS_AT_ONCE):
                if not isinstance(events, Status):
                    self._route(events)
            await asyncio.sleep(0)  # a receive that finds a message doesn't let other tasks run

    def stop(self, reason: str) -> None:
        """Fail every open request, and every later one."""
        self._stop_reason = self._stop_reason or reason
        self.stopped.set()
        self._started.set()
        for generation in self._tracked.values():
            generation.fail(EngineError(self._stop_reason))
        self._tracked.clear()

    def close(self) -> None:
        self._inbox.close()
        for outbox in (self._scheduler, *self._tokenizers):
            outbox.close()

    def _route(self, events: list[TextEvent]) -> None:
        orphans = []
        for event in events:
            if generation := self._tracked.get(event.id):
                generation.deliver(event)
                if isinstance(event, TextOutput) and event.finish_reason:
                    del self._tracked[event.id]
            elif isinstance(event, Admitted):
                orphans.append(event.id)  # its abort overtook it while it was being tokenized
        self._abort(orphans)

    def _abort(self, ids: list[int]) -> None:
        if ids:
            self._scheduler.send([Abort(id) for id in ids])
