"""Tracks one client request in the frontend, and collects its outputs as the engine sends them."""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator

from minisgl.core import EngineError, RequestError, SamplingParams
from minisgl.core.completion import Completion
from minisgl.core.errors import InternalError, QueueFullError
from minisgl.core.messages import FrontendEvent, Queued, Rejected, TextOutput

Update = tuple[int, TextOutput]  # a choice's index, and what it has just produced

_KEEP_ALIVE_SECONDS = 5
# How many outputs a reader may be behind, beyond what the sockets hold.
_MAX_UNREAD, _MAX_UNREAD_PER_CHOICE = 16384, 64
_MAX_LOGPROBS = 2**22  # per request, for its prompts and again for its outputs; top logprobs count too


class PoisonError(EngineError):
    """The request crashes the workers, and would do so again if it were retried."""


class Generation:
    """One request's sequences: `n` choices for each prompt, with consecutive ids, prompt by prompt."""

    def __init__(self, ids: range, params: SamplingParams) -> None:
        self.ids = ids
        self.completions = [Completion() for _ in ids]
        self.first_choices = self.completions[:: params.n]  # one for each prompt
        self.error: RequestError | EngineError | QueueFullError | None = None
        self.names: Collection[str] = ()  # by which it can be aborted
        self.is_aborted = False
        self.opened_at = time.monotonic()
        self.started_at: float | None = None  # when its first sequence left the scheduler's queue
        self.first_output_at: float | None = None
        self.last_output_at: dict[int, float] = {}  # by id
        self.silent_ticks = 0  # a stream resets it with each write
        self._num_admitted = self._num_finished = 0
        self._logprobs_per_prompt_token = 0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
        self._num_prompt_logprobs = 0
        self._unread: deque[TextOutput] = deque()
        self._changed = asyncio.Event()

    @property
    def is_finished(self) -> bool:
        return self._num_finished == len(self.ids)

    @property
    def has_succeeded(self) -> bool:
        """Whether all choices finished, and no bug failed the reply after the last token."""
        return self.is_finished and not isinstance(self.error, InternalError)

    @property
    def needs_keep_alive(self) -> bool:
        return self.silent_ticks >= _KEEP_ALIVE_SECONDS

    def bounded(self, params: SamplingParams, context: int) -> SamplingParams:
        """Cap an unset `max_tokens` so that the logprobs fit in memory. Refuses one that is too large."""
        if params.logprobs is None:
            return params
        most = _MAX_LOGPROBS // (len(self.ids) * (1 + params.logprobs))
        asked = params.min_tokens if params.max_tokens is None else params.max_tokens
        if min(asked, context) > most:
            message = (
                f"the outputs may have {_MAX_LOGPROBS} logprobs, which at {1 + params.logprobs} a token and "
                f"{len(self.ids)} sequences is {most} tokens each; ask for fewer, or split the request"
            )
            self.fail(error := RequestError(message, "logprobs"))
            raise error
        if params.max_tokens is None and most < context:
            return dataclasses.replace(params, max_tokens=most)
        return params

    def deliver(self, event: FrontendEvent) -> None:
        """Take one event from the engine, and wake the reader."""
        if isinstance(event, TextOutput):
            self._unread.append(event)
        elif isinstance(event, Queued):
            self._admit(event)
        elif isinstance(event, Rejected):
            self.fail(event.error())
        elif event.transient:
            self.fail(EngineError(event.message))
        elif event.param:
            self.fail(RequestError(event.message, event.param))
        else:
            self.fail(InternalError() if event.is_internal else PoisonError(event.message))
        self._changed.set()

    def fail(self, error: RequestError | EngineError | QueueFullError) -> None:
        self.error = self.error or error
        self._changed.set()

    def tick(self) -> None:
        """Call once a second. Wakes a silent stream for a keep-alive, and fails a reader far behind."""
        self.silent_ticks += 1
        if self.silent_ticks % _KEEP_ALIVE_SECONDS == 0:
            self._changed.set()
        limit = _MAX_UNREAD + _MAX_UNREAD_PER_CHOICE * len(self.ids)
        if len(self._unread) > limit:
            self._unread.clear()
            self.fail(EngineError(f"the client reads too slowly: it fell more than {limit} tokens behind"))

    async def admitted(self) -> None:
        """Wait until all prompts are admitted, so that a 200 is safe to send. Raises if one is refused."""
        while self._num_admitted < len(self.ids):
            await self._next_change()

    async def updates(self) -> AsyncIterator[Iterator[Update]]:
        """Yield batches of new outputs until all choices have ended. A batch may be empty.

        Iterating over a batch adds its outputs to `completions`.
        """
        while not self._unread:
            await self._next_change()
            if not self._unread:
                yield iter(())
        self.first_output_at = time.monotonic()
        while self._num_finished < len(self.ids):
            if not self._unread:
                await self._next_change()
            yield self._read()

    async def finished(self) -> None:
        async for updates in self.updates():
            deque(updates, maxlen=0)

    def _admit(self, event: Queued) -> None:
        completion = self.completions[event.id - self.ids.start]
        completion.num_prompt_tokens, completion.prompt_ids = event.num_prompt_tokens, event.prompt_ids
        self._num_prompt_logprobs += event.num_prompt_tokens * self._logprobs_per_prompt_token
        if isinstance(self.error, QueueFullError | RequestError):
            return  # it is refused, so `admitted` must not return
        if self._num_prompt_logprobs <= _MAX_LOGPROBS:
            self._num_admitted += 1
            return
        message = f"the prompts have more than {_MAX_LOGPROBS} logprobs; ask for fewer, or split the request"
        self.fail(RequestError(message, "prompt_logprobs"))

    def _read(self) -> Iterator[Update]:
        while self._unread:
            output = self._unread.popleft()
            index = output.id - self.ids.start
            self.completions[index].add(output)
            self.completions[index].finish_order = self._num_finished
            self._num_finished += output.finish_reason is not None
            yield index, output

    async def _next_change(self) -> None:
        if self.error:
            raise self.error
        self._changed.clear()
        await self._changed.wait()
