"""Compiles a grammar under limits in another process, to learn whether the scheduler can safely compile it.

llguidance has no limit on its time, and a long chain of `$ref` or of properties overflows its stack.
Neither can be stopped or survived on a thread. Starting Python takes far longer than most grammars do, so a
fork server stays running and forks once for each trial.
"""

import contextlib
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from enum import Enum, auto
from pathlib import Path
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from minisgl.core import EngineError
from minisgl.core.errors import one_line
from minisgl.parent_death import parent_death_hook

# Each optional property that may come next takes about four items, and the defaults run out in mid-reply.
PARSER_LIMITS = LLParserLimits(max_items_in_row=2**15, step_max_items=2**19, verbose_errors=False)

_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # what the threads that compute masks have, and less than the compiling ones
_ANSWER_SECONDS = 30  # far above any limit on CPU time, so only a stuck process reaches it
_ATTEMPTS = 2


class Verdict(Enum):
    SAFE = auto()  # it may still be invalid, which the real compile reports
    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()  # heap or stack


class ForkServer:
    """Runs one trial at a time. Its process ends with this object, or with the thread that started it."""

    def __init__(self) -> None:
        self._stop: weakref.finalize[..., ForkServer] | None = None

    def start(self) -> None:
        """Start the process, unless it has been started. The first trial does so too."""
        if self._stop:
            return
        command = [sys.executable, "-P", "-m", __name__, "grammar-trial"]  # the role is only there for `ps`
        with contextlib.ExitStack() as cleanup:
            ours, theirs = socket.socketpair()
            cleanup.enter_context(ours).settimeout(_ANSWER_SECONDS)
            with theirs:
                process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            self._socket, self._stop = ours, weakref.finalize(self, cleanup.pop_all().close)

    def trial(self, source: str, cpu_seconds: float) -> Verdict:
        """Raises EngineError if the trial keeps failing for reasons that say nothing about the grammar."""
        for _ in range(_ATTEMPTS):
            try:
                return self._ask(source, cpu_seconds)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                reason = "the trial process died" if isinstance(error, EOFError) else one_line(error)
                if self._stop:
                    self._stop()
                self._stop = None
        raise EngineError(reason)

    def _ask(self, source: str, cpu_seconds: float) -> Verdict:
        self.start()
        self._socket.sendall(pickle.dumps((source, cpu_seconds)))
        with self._socket.makefile("rb") as answers:
            status = pickle.load(answers)
        if status == 0:
            return Verdict.SAFE
        if status == -signal.SIGPROF:
            return Verdict.OUT_OF_TIME
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # Rust aborts when malloc fails
            return Verdict.OUT_OF_MEMORY
        raise OSError(
            f"the trial process got signal {-status}" if status < 0 else "the trial process could not run"
        )


def _serve() -> None:
    """Answer each grammar with the exit status of its trial, until the parent closes the socket."""
    _end_with_parent()
    for number in (signal.SIGPROF, signal.SIGCHLD, signal.SIGINT):  # a parent may have ignored them
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # when memory runs out, Linux should kill a trial first
        Path("/proc/self/oom_score_adj").write_text("1000")
    tokenizer = LLTokenizer("byte")  # the model's would take a second to load
    parent = socket.socket(fileno=0)
    questions = parent.makefile("rb")
    while questions.peek(1):
        source, cpu_seconds = pickle.load(questions)
        try:
            pid = os.fork() or _run_trial(tokenizer, source, cpu_seconds)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except OSError:
            status = 1
        parent.sendall(pickle.dumps(status))


def _run_trial(tokenizer: LLTokenizer, source: str, cpu_seconds: float) -> NoReturn:
    try:
        _end_with_parent()
        for kind, limit in {resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}.items():
            with contextlib.suppress(ValueError):  # it is lower already, or the system has no such limit
                resource.setrlimit(kind, (limit, limit))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=_compile_and_exit, args=(tokenizer, source))
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def _compile_and_exit(tokenizer: LLTokenizer, source: str) -> NoReturn:
    # In the byte tokenizer, 256 is a special token.
    source = re.sub(r"<\[\d+\]>", "<[256]>", source)
    LLMatcher(tokenizer, source, log_level=0, limits=PARSER_LIMITS).compute_bitmask()
    os._exit(0)


def _end_with_parent() -> None:
    if hook := parent_death_hook(signal.SIGKILL):
        hook()


if __name__ == "__main__":
    _serve()
