"""Runs the HTTP server: binds the port, starts the engine and uvicorn, and shuts both down."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import EngineError, StartupError
from minisgl.core.model_spec import Checkpoint
from minisgl.server.http.connections import Listener, close_idle, raise_file_limit
from minisgl.server.http.request_log import RequestLog
from minisgl.server.http.tls import tls_settings
from minisgl.server.supervisor import running_engine

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that they never reuse one that we just closed
_LAST_REPLY_SECONDS = 2
_STALLED_READER_SECONDS = 120
# While a thread parses a body, the event loop waits this long for the GIL after each system call.
_EVENT_LOOP_GIL_WAIT_SECONDS = 0.0005


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the supervisor handles signals


def serve(config: Config) -> None:
    raise_file_limit()
    sys.setswitchinterval(_EVENT_LOOP_GIL_WAIT_SECONDS)
    tls = tls_settings(config)
    # The port comes first: if it is taken, that shows before a download or a load.
    with _listen(config.host, config.port) as listener:
        asyncio.run(_serve(config, open_checkpoint(config), listener, tls))


async def _serve(config: Config, checkpoint: Checkpoint, listener: Listener, tls: dict[str, Any]) -> None:
    host, port = listener.getsockname()[:2]
    async with running_engine(config, checkpoint) as client:
        from minisgl.server.app import create_app  # late, so that FastAPI loads while the workers start

        settings = uvicorn.Config(
            RequestLog(create_app(client)),
            lifespan="off",
            log_level="warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_REPLY_SECONDS,
            **tls,
        )
        server = _Server(settings)
        listener.on_full = lambda: close_idle(server.server_state.connections)
        asyncio.get_running_loop().set_exception_handler(listener.handle_loop_error)
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: client.stop("the HTTP server has stopped"))
        with contextlib.suppress(EngineError):
            await client.ready()
            logger.info(
                "Ready at %s://%s:%d", "https" if tls else "http", f"[{host}]" if ":" in host else host, port
            )
        await client.stopped.wait()
        server.should_exit = True
        await serving


def _listen(host: str, port: int) -> Listener:
    try:
        # IPv4 first, since clients that are given "localhost" may try nothing else.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        # asyncio switches Nagle's delay off only on sockets that name their protocol.
        listener = Listener(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit it. Otherwise a client that never reads keeps its place in the queue for ever.
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_READER_SECONDS * 1000)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"can't listen on --host {host} --port {port}: {reason}") from None
    return listener
