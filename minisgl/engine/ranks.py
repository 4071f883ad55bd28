"""Worker processes for an engine that has no server to start them."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from minisgl.child import Child, Orders, stop_children
from minisgl.config import Config
from minisgl.core.model_spec import Checkpoint
from minisgl.engine.remote import RemoteExecutor
from minisgl.transport import make_socket_folder


@contextmanager
def running_ranks(config: Config, checkpoint: Checkpoint) -> Iterator[RemoteExecutor]:
    children: list[Child] = []
    with ExitStack() as cleanup:
        folder = make_socket_folder()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.callback(stop_children, children)
        for rank in range(config.tensor_parallel_size):
            children.append(
                Child("minisgl.worker.process", Orders("worker", rank, config, checkpoint, folder))
            )
        yield cleanup.enter_context(closing(RemoteExecutor(folder, children)))
