"""Gives each HTTP request an id, and logs one line when it has ended."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minisgl.server.engine_client.generation import Generation
from minisgl.server.engine_client.metrics import Outcome

logger = logging.getLogger(__name__)

_POLLED_PATHS = frozenset({"/health", "/health_generate", "/metrics", "/get_load"})
_ID_HEADER = b"x-request-id"
_MAX_CHARACTERS = 128  # of anything that a client chose
_USABLE_ID = re.compile(rb"[ -~]{1,%d}" % _MAX_CHARACTERS)
_CLIENT_LEFT = 499  # nginx's status for it


class RequestLog:
    """ASGI middleware that logs each request. It wraps the whole app, so as to see the app's own 500s.

    A route that generates leaves its `Generation` in the scope, as "generation". One that refuses a request
    with the status 200 says so in "outcome".
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        try:
            await self.app(scope, exchange.receive, exchange.send)
        finally:
            generation = scope.pop("generation", None)  # an idle connection keeps its last scope
            if scope["path"] not in _POLLED_PATHS:
                logger.info("request %s", exchange.describe(generation))


class _Exchange:
    """Wraps one request's ASGI `receive` and `send`, to add its id and observe how it ends."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        given = dict(scope["headers"]).get(_ID_HEADER, b"")
        self._id = given.decode() if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        scope["request_id"] = self._id
        self._arrived_at = time.monotonic()
        self._status = 0
        self._is_answered = self._has_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_answered:
            self._has_left, self._status = True, self._status or _CLIENT_LEFT
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self._status = self._status or message["status"]
            message["headers"] = [*message.get("headers", ()), (_ID_HEADER, self._id.encode())]
        elif not message.get("more_body"):
            self._is_answered = True
        return self._send(message)

    def describe(self, generation: Generation | None) -> str:
        route = self._scope.get("route")  # its pattern, since a path may hold a stored response's secret id
        fields = {
            "id": _escaped(self._id),
            "method": _escaped(self._scope["method"]),
            "route": route.path_format if route else _escaped(self._scope["path"]),
            "status": self._status or 500,
            "outcome": self._scope.get("outcome") or self._outcome(generation),
            **(_generated(generation) if generation else {}),
            "total_s": f"{time.monotonic() - self._arrived_at:.3f}",
        }
        return " ".join(f"{name}={value}" for name, value in fields.items())

    def _outcome(self, generation: Generation | None) -> Outcome:
        if self._has_left and not (generation and generation.error):
            return "disconnected"
        if self._status == 429:
            return "queue_full"
        if 400 <= self._status < 500 and not generation:
            return "rejected"
        is_whole = self._is_answered and self._status < 400 and (not generation or generation.has_succeeded)
        return "finished" if is_whole else "failed"


def _generated(generation: Generation) -> dict[str, object]:
    """Return a generation's log fields: token counts as in `usage`, and the latencies that it has."""
    reasons = {choice.finish_reason or "abort" for choice in generation.completions}
    moments = {"queue_s": generation.started_at, "first_token_s": generation.first_output_at}
    return {
        "prompt_tokens": sum(choice.num_prompt_tokens for choice in generation.first_choices),
        "cached_tokens": sum(choice.num_cached_tokens for choice in generation.first_choices),
        "output_tokens": sum(len(choice.token_ids) for choice in generation.completions),
        "finish_reason": ",".join(sorted(reasons)),
        **{name: f"{at - generation.opened_at:.3f}" for name, at in moments.items() if at is not None},
    }


def _escaped(text: str) -> str:
    """Truncate and percent-encode a client's text, so that it can't pass for another field or line."""
    return quote(text[:_MAX_CHARACTERS], safe="/:")
