"""Typed messages between our processes, over ZMQ sockets in a private folder.

Each process binds an inbox, and anyone may connect to it, before or after. Sending never blocks.
"""

import os
import tempfile
from typing import Any, cast

import msgspec
import zmq
import zmq.asyncio

_LONGEST_TEMP_PATH = 60  # a socket's whole path must fit in about 100 bytes


def make_socket_folder(inside: str | None = None) -> str:
    """Only this user can enter it."""
    if inside:
        return tempfile.mkdtemp(prefix="", dir=inside)
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return tempfile.mkdtemp(prefix="minisgl-", dir=None if is_short else "/tmp")


def _socket(kind: int) -> zmq.Socket:
    return _unbounded(zmq.Context.instance().socket(kind))


def _unbounded(socket: zmq.Socket) -> zmq.Socket:
    socket.hwm = 0  # no limit, so that two processes can never wait on each other
    socket.linger = 0
    return socket


class Outbox:
    def __init__(self, folder: str, name: str) -> None:
        self.socket = _socket(zmq.PUSH)
        self.socket.reconnect_ivl = 10
        self.socket.connect(f"ipc://{folder}/{name}")

    def send(self, message: Any) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        self.socket.close()


class Inbox:
    def __init__(self, folder: str, name: str, message_type: Any) -> None:
        self.socket = _socket(zmq.PULL)
        self.socket.bind(f"ipc://{folder}/{name}")
        self.decoder = msgspec.msgpack.Decoder(message_type)

    def poll(self, seconds: float = 0) -> bool:
        """Whether a message is there within the time."""
        return bool(self.socket.poll(int(seconds * 1000)))

    def receive(self) -> Any:
        return self.decoder.decode(self.socket.recv())

    def close(self) -> None:
        self.socket.close()


class Watch:
    """Waits on several inboxes and file descriptors at once."""

    def __init__(self, sources: list[Inbox | int]) -> None:
        self.sources = {source.socket if isinstance(source, Inbox) else source: source for source in sources}
        self.poller = zmq.Poller()
        for source in self.sources:
            self.poller.register(source, zmq.POLLIN)

    def readable(self, seconds: float | None) -> list[Inbox | int]:
        ready = self.poller.poll(None if seconds is None else int(seconds * 1000))
        return [self.sources[source] for source, _ in ready]


class AsyncInbox:
    def __init__(self, folder: str, name: str, message_type: Any) -> None:
        self.socket = zmq.asyncio.Socket(zmq.Context.instance(), zmq.PULL)
        _unbounded(self.socket).bind(f"ipc://{folder}/{name}")
        self.decoder = msgspec.msgpack.Decoder(message_type)

    async def receive(self) -> Any:
        return self.decoder.decode(await self.socket.recv())

    async def receive_waiting(self, limit: int) -> list[Any]:
        """The next message, and those that are already there behind it."""
        messages = [await self.receive()]
        while len(messages) < limit and cast(int, self.socket.events) & zmq.POLLIN:
            messages.append(await self.receive())
        return messages

    def close(self) -> None:
        self.socket.close()
