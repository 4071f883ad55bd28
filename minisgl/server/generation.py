"""One client request's choices, as the engine's events for them arrive."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator

from minisgl.core import EngineError, RequestError
from minisgl.core.completion import Completion
from minisgl.core.messages import Admitted, Failed, Rejected, TextEvent, TextOutput

Update = tuple[int, TextOutput]  # a choice's index, and what it has just produced


class Generation:
    """The choices of all its prompts have consecutive ids, prompt by prompt."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.completions = [Completion() for _ in ids]
        self._num_admitted = self._num_finished = 0
        self._unread: deque[TextOutput] = deque()
        self._error: RequestError | EngineError | None = None
        self._changed = asyncio.Event()

    def deliver(self, event: TextEvent) -> None:
        if isinstance(event, Admitted):
            self.completions[event.id - self.ids.start].num_prompt_tokens = event.num_prompt_tokens
            self._num_admitted += 1
        elif isinstance(event, Rejected):
            self.fail(RequestError(event.message, event.param))
        elif isinstance(event, Failed):
            self.fail(EngineError(event.message))
        else:
            self._unread.append(event)
        self._changed.set()

    def fail(self, error: RequestError | EngineError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def admitted(self) -> None:
        """Returns once no prompt can be refused any more, so that a 200 is safe to send."""
        while self._num_admitted < len(self.ids):
            await self._next_change()

    async def updates(self) -> AsyncIterator[Iterator[Update]]:
        """Whatever has come since the last time, until all choices end. Reading it fills `completions`."""
        while self._num_finished < len(self.ids):
            if self._unread:
                yield self._read()
            else:
                await self._next_change()

    async def finished(self) -> None:
        async for updates in self.updates():
            deque(updates, maxlen=0)

    def _read(self) -> Iterator[Update]:
        while self._unread:
            output = self._unread.popleft()
            index = output.id - self.ids.start
            self.completions[index].add(output)
            self._num_finished += output.finish_reason is not None
            yield index, output

    async def _next_change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()
