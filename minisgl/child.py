"""Starts and stops child processes (`Child`), and runs a child's main function (`run_as_child`).

Parent and child share a socket pair. The child reads its start-up arguments from it, and
writes its error message to it if it fails. Each side sees it close as soon as the other dies, for any reason.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

import msgspec

from minisgl.config import Config
from minisgl.console import start_logging
from minisgl.core import EngineError, StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint
from minisgl.parent_death import parent_death_hook

_REFUSED_TO_START, _GAVE_UP = 2, 3


class ChildArgs(msgspec.Struct):
    """A child process's start-up arguments."""

    role: str
    index: int  # among the children of this role
    config: Config
    checkpoint: Checkpoint
    socket_folder: str
    leads_group: bool = True  # else it is in its parent's process group, and is killed with it

    @property
    def is_one_of_ranks(self) -> bool:
        return self.role == "worker" and self.config.tensor_parallel_size > 1


class Child:
    """The parent's handle on a child process, which runs `python -m module`."""

    def __init__(self, module: str, args: ChildArgs) -> None:
        self.name = f"{args.role} process" + (f" of rank {args.index}" if args.is_one_of_ranks else "")
        self.leads_group = args.leads_group
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, args.role],  # the role is only there for `ps`
                stdin=theirs.fileno(),
                stdout=2,  # standard output belongs to the parent's user
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # Ctrl-C goes to the parent alone, which decides what it means.
                start_new_session=args.leads_group,
                preexec_fn=_tie_to_parent(args),
            )
        self.connection.sendall(msgspec.json.encode(args) + b"\n")

    def cause_of_death(self) -> StartupError | EngineError:
        """Wait for the child to exit, and return its error. Call it once `connection` is readable."""
        try:
            message = self.connection.recv(4096).decode(errors="replace")
        except ConnectionResetError:  # it died before it had read its arguments
            message = ""
        status = self.process.wait()
        if status == _REFUSED_TO_START and message:
            return StartupError(message)
        if status == _GAVE_UP and message:
            return EngineError(message)
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        return EngineError(f"the {self.name} died: {message or how}")


def _tie_to_parent(args: ChildArgs) -> Callable[[], object] | None:
    """Return a `preexec_fn` that has Linux signal the child when its parent dies (PR_SET_PDEATHSIG).

    The socket alone is not enough, because a child that was suspended (SIGSTOP) can't watch it.
    """
    # Not for the ranks of an `LLM` or for Ray's driver: Linux sends the signal when the thread that started
    # the child ends, and theirs may end before the process does.
    if args.role in ("worker", "ray") and args.leads_group:
        return None
    # The detokenizer is resumed rather than killed, so that it can remove the socket folder before it exits.
    return parent_death_hook(signal.SIGCONT if args.role == "detokenizer" else signal.SIGKILL)


def describe(children: list[Child]) -> str:
    return ", ".join(f"the {child.name} (pid {child.process.pid})" for child in children)


def stop_children(children: list[Child]) -> None:
    """Kill and reap the children. They hold nothing worth saving, and SIGKILL also ends a hung one."""
    for child in children:
        child.process.kill()
        if child.leads_group:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # none of the group is left
                os.killpg(child.process.pid, signal.SIGKILL)
    for child in children:
        child.process.wait()
        child.connection.close()


def run_as_child(main: Callable[[ChildArgs], None]) -> NoReturn:
    """Run `main` in a child process. Exits if any thread raises, or if the parent dies."""
    parent = socket.socket(fileno=os.dup(0))
    args = msgspec.json.decode(parent.makefile("rb").readline(), type=ChildArgs)
    start_logging(args.config.log_level)
    sys.stdout = sys.stderr  # stray prints go to the log

    def die(error: BaseException | None) -> NoReturn:
        try:
            if isinstance(error, StartupError | EngineError):
                parent.sendall(str(error).encode(errors="replace"))
            elif error:
                traceback.print_exception(error)
                parent.sendall(f"{type(error).__name__}: {one_line(error)}".encode(errors="replace"))
        finally:
            statuses: dict[type, int] = {StartupError: _REFUSED_TO_START, EngineError: _GAVE_UP}
            os._exit(statuses.get(type(error), 1))

    def follow_parent() -> None:
        try:
            parent.recv(1)
        finally:
            for _ in range(3):  # a process that is still starting may add its socket meanwhile
                shutil.rmtree(args.socket_folder, ignore_errors=True)
            if args.leads_group:
                os.killpg(0, signal.SIGKILL)  # our own children may be stuck
            die(None)

    threading.excepthook = lambda failure: die(failure.exc_value)
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        main(args)
    except BaseException as error:
        die(error)
    die(None)
