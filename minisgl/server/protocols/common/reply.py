"""Runs a request while its client stays connected, and sends the result whole or as an SSE stream."""

import asyncio
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from minisgl.core import EngineError, RequestError
from minisgl.core.completion import Completion
from minisgl.core.errors import InternalError
from minisgl.core.messages import MAX_COPIED_BYTES, Submission, TextOutput
from minisgl.core.queries import Question, Tokenize
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.engine_client.copies import copied_bytes
from minisgl.server.engine_client.generation import Generation
from minisgl.server.http.errors import describe
from minisgl.server.protocols.common.images import with_images_fetched

logger = logging.getLogger(__name__)

Event = dict[str, Any] | str  # JSON, or plain text

_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip and proxies count as traffic
_WRITE_BYTES = 2**16
_QUICK_LOGPROBS = 256  # tokens
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
)


class WireFormat(Protocol):
    """Formats a generation for one protocol: as a `whole` body, or as a stream's events.

    `choices` holds all that each choice has produced so far. Events should come from generators, so that
    those with many logprobs can be formatted in a thread.
    """

    @property
    def ids(self) -> Iterable[str]:
        """What the client knows the reply by."""

    def whole(self, choices: list[Completion]) -> Any: ...

    def opening(self, choices: list[Completion]) -> Iterable[Event]: ...

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterable[Event]: ...

    def closing(self, choices: list[Completion]) -> Iterable[Event]: ...


class NamedEventFormat(WireFormat, Protocol):
    """A format whose events are JSON objects with a `type`, and which has its own error events."""

    def failure(self, choices: list[Completion], error: Exception) -> Iterable[Event]: ...


class WhileConnected(Response, ABC):
    """A response whose work is cancelled when the client disconnects.

    It is plain ASGI, because it must notice a disconnect while it has nothing to send.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = asyncio.create_task(self._reply(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        try:
            await asyncio.wait([replying, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            replying.cancel()
        if replying.done():
            replying.result()

    @abstractmethod
    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class TokenizerReply(WhileConnected):
    """Answers a request with a tokenizer query. `to_body` builds the body from the query's result."""

    def __init__(self, client: EngineClient, question: Question, to_body: Callable[[Any], Any]) -> None:
        super().__init__()
        self.client = client
        self.question = question
        self.to_body = to_body

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        question = self.question
        if isinstance(question, Tokenize):
            question = Tokenize(await with_images_fetched(question.submission, self.client.config, scope))
        body = msgspec.json.encode(self.to_body(await self.client.ask(question)))
        await Response(body, media_type="application/json")(scope, receive, send)


class Reply(WhileConnected):
    """Submits a request to the engine, and sends its output in the format `wire`."""

    def __init__(
        self, client: EngineClient, submissions: list[Submission], wire: WireFormat, stream: bool
    ) -> None:
        super().__init__()
        self.client = client
        self.submissions = submissions
        self.wire = wire
        self.stream = stream

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["reservation"].grow(min(copied_bytes(self.submissions), MAX_COPIED_BYTES))  # more gets a 400
        submissions = [await with_images_fetched(one, self.client.config, scope) for one in self.submissions]
        async with self.client.generate(
            submissions, {scope.get("request_id", ""), *self.wire.ids}
        ) as generation:
            scope["generation"] = generation  # for the request's log line
            if self.stream:
                await self._send_stream(generation, send)
            else:
                await generation.finished()
                self._check_ending(generation)
                body = msgspec.json.encode(await self._whole(generation.completions))
                await Response(body, media_type="application/json")(scope, receive, send)

    def _check_ending(self, generation: Generation) -> None:
        """Raises if the protocol has no way to say how the generation has ended."""

    async def _whole(self, choices: list[Completion]) -> Any:
        if _is_slow_to_format(choices):
            return await asyncio.to_thread(self.wire.whole, choices)
        return self.wire.whole(choices)

    async def _send_stream(self, generation: Generation, send: Send) -> None:
        body = bytearray()

        async def flush(more: bool = True) -> None:
            if body or generation.needs_keep_alive:
                generation.silent_ticks = 0
                written = bytes(body) or _KEEP_ALIVE
                body.clear()
                await send({"type": "http.response.body", "body": written, "more_body": more})

        async def write(events: Iterable[Event], is_slow: bool = False) -> None:
            for event in await asyncio.to_thread(lambda: [*events]) if is_slow else events:
                # In pieces, so that a reader's backlog is never formatted all at once while others wait.
                if len(body) > _WRITE_BYTES:
                    await flush()
                    await asyncio.sleep(0)
                body.extend(self._frame(event))

        choices = generation.completions
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await write(self.wire.opening(choices))
        await flush()
        try:
            async for updates in generation.updates():
                for index, output in updates:
                    await write(self.wire.update(choices, index, output), _is_slow_to_format([output]))
                await flush()
            self._check_ending(generation)
            await write(self._last_events(choices, None), _is_slow_to_format(choices))
        except Exception as error:
            if not isinstance(error, EngineError | RequestError):
                logger.exception("A request has failed while its stream was written")
                generation.fail(InternalError())
            await write(self._last_events(choices, error), _is_slow_to_format(choices))
        await flush(more=False)

    def _last_events(self, choices: list[Completion], error: Exception | None) -> Iterable[Event]:
        return chain([describe(error)[1]] if error else self.wire.closing(choices), ["[DONE]"])

    def _frame(self, event: Event) -> bytes:
        """Encode one server-sent event. Plain text takes a `data:` line for each of its lines."""
        if isinstance(event, str):
            return "".join(f"data: {line}\n" for line in re.split(r"\r\n|\r|\n", event)).encode() + b"\n"
        return b"data: " + msgspec.json.encode(event) + b"\n\n"


class NamedEventReply(Reply):
    """A reply whose SSE events are named after their type, and whose stream has no [DONE]."""

    wire: NamedEventFormat

    def _check_ending(self, generation: Generation) -> None:
        if generation.completions[0].finish_reason == "abort":
            raise RequestError("the request was aborted on the server")

    def _last_events(self, choices: list[Completion], error: Exception | None) -> Iterable[Event]:
        return self.wire.failure(choices, error) if error else self.wire.closing(choices)

    def _frame(self, event: Event) -> bytes:
        assert isinstance(event, dict)
        return f"event: {event['type']}\n".encode() + super()._frame(event)


def _is_slow_to_format(outputs: Iterable[Completion | TextOutput]) -> bool:
    """Whether there are so many logprobs that formatting them needs a thread, or would stall streams."""
    return sum(len(one.logprobs or ()) + len(one.prompt_logprobs or ()) for one in outputs) > _QUICK_LOGPROBS
