"""The chat page's real routes and key guard, in front of an API whose every byte the test supplies."""

import asyncio
import json
import socket
import threading
import time
from queue import Empty, SimpleQueue

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse

from minisgl.server.http.api_key import RequireKey
from minisgl.server.page.routes import routes

PREFIX = "/behind/a/proxy"
DONE = b"data: [DONE]\n\n"
HANG_UP = None
PHONE = {"width": 360, "height": 640}
GAUGES = {"requests_running": 0, "requests_waiting": 0, "kv_tokens_in_use": 0, "kv_tokens": 64}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


class Backend:
    """Serves from a thread, under a path prefix that it strips as a proxy would."""

    def __init__(self):
        self.reset()
        self._app = FastAPI()
        self._app.include_router(routes(None))
        self._app.get("/metrics")(self._metrics)
        self._app.get("/v1/models")(self._models)
        self._app.post("/v1/chat/completions")(self._chat)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}{PREFIX}/"
        config = uvicorn.Config(self._proxy, interface="asgi3", lifespan="off", log_config=None, ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    def reset(self):
        self.model, self.key, self.is_up, self.refusal = "acme/first", None, True, None
        self.image_limits, self._requests = None, SimpleQueue()

    def next_request(self):
        """Waits for a chat request, and returns its body. `feed` then goes to its stream."""
        body, self._stream = self._requests.get(timeout=30)
        return body

    def has_request(self):
        time.sleep(0.1)
        return not self._requests.empty()

    def feed(self, *pieces):
        """Each is a reply's text, an event, raw bytes or HANG_UP."""
        for piece in pieces:
            event = delta(content=piece) if isinstance(piece, str) else piece
            self._stream.put(f"data: {json.dumps(event)}\n\n".encode() if isinstance(event, dict) else event)

    async def _proxy(self, scope, receive, send):
        app = RequireKey(self._app, self.key) if self.key else self._app
        if not self.is_up or not scope["path"].startswith(PREFIX):
            app = PlainTextResponse("Bad Gateway", 502)
        await app(scope | {"path": scope["path"].removeprefix(PREFIX)}, receive, send)

    async def _metrics(self):
        return PlainTextResponse("".join(f"minisgl_{name} {value}\n" for name, value in GAUGES.items()))

    async def _models(self):
        return {"data": [{"id": self.model, "image_limits": self.image_limits}]}

    async def _chat(self, request: Request):
        stream, refusal = SimpleQueue(), self.refusal
        self._requests.put((await request.json(), stream))
        return JSONResponse({"error": refusal}, 400) if refusal else StreamingResponse(_drain(stream))


async def _drain(stream):
    yield b": keep-alive\n\n"
    piece = b""
    while piece != DONE:
        try:
            piece = stream.get_nowait()
        except Empty:
            await asyncio.sleep(0.005)
            continue
        if piece is HANG_UP:
            return
        yield piece
