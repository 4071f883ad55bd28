"""Starts the engine's processes, and makes sure that they end together."""

import asyncio
import logging
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager

from minisgl.child import Child, ChildArgs, describe, stop_children
from minisgl.config import Config
from minisgl.console import waiting_for
from minisgl.core.model_spec import Checkpoint
from minisgl.server.engine_client.client import SHUTTING_DOWN, EngineClient
from minisgl.transport import make_socket_folder

logger = logging.getLogger(__name__)


@asynccontextmanager
async def running_engine(config: Config, checkpoint: Checkpoint) -> AsyncIterator[EngineClient]:
    """Start the tokenizer, detokenizer and scheduler processes, and yield a client for them.

    A signal or a child's death sets `client.stopped`, and the block should then end. On leaving, all children
    are killed, and the error of one that died is raised.
    """
    loop = asyncio.get_running_loop()
    children: list[Child] = []
    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        if not client.stopped.is_set():
            failures.append(error)
            client.stop(str(error))

    def on_child_exit(child: Child) -> None:
        loop.remove_reader(child.connection)
        fail(child.cause_of_death())

    async def keep_running(job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception as error:
            fail(error)

    async def report_slow_start() -> None:
        with waiting_for(f"{describe(children)} to be ready"):
            await client.ready()

    def terminate() -> None:
        if client.is_draining or config.shell:
            client.stop(SHUTTING_DOWN)
        else:
            logger.info("Stopping: open requests have %g s to finish", config.drain_timeout)
            client.drain()

    with ExitStack() as cleanup:
        folder = make_socket_folder()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.callback(stop_children, children)
        client = EngineClient(config, checkpoint, folder)
        cleanup.callback(client.close)
        loop.add_signal_handler(signal.SIGINT, client.stop, SHUTTING_DOWN)
        loop.add_signal_handler(signal.SIGTERM, terminate)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signal.SIGHUP, terminate)
        for role, module, count in (
            ("detokenizer", "minisgl.text", 1),
            ("tokenizer", "minisgl.text", config.num_tokenizer),
            ("scheduler", "minisgl.engine.process", 1),
        ):
            for index in range(count):
                children.append(child := Child(module, ChildArgs(role, index, config, checkpoint, folder)))
                client.children.append((role, child.process.pid))
                loop.add_reader(child.connection, on_child_exit, child)
                cleanup.callback(loop.remove_reader, child.connection)
        for job in (client.receive_forever, client.watch_forever, report_slow_start):
            cleanup.callback(asyncio.create_task(keep_running(job)).cancel)
        yield client
    if failures:
        raise failures[0]
