"""Compiles a grammar in a process of its own first.

llguidance has no limit on its time, and a long chain of `$ref` or of properties overflows its stack.
Neither can be stopped or survived on a thread.
"""

import contextlib
import os
import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

from minisgl.core import RequestError

_CPU_SECONDS = 3
_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # what the threads that compute masks have, and less than the compiling ones
_HARMLESS_CHARACTERS = 1024  # too few to do any of that, and not worth the wait for a process


def try_compiling(source: str, field: str) -> None:
    """Raises RequestError if compiling would take too much. Other faults are left to the real compile."""
    if len(source) <= _HARMLESS_CHARACTERS:
        return
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=source.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if trial.returncode:
        raise RequestError(
            f"{field} is too complex: compiling it takes more than {_CPU_SECONDS} s or too much memory", field
        )


def _compile(source: str) -> None:
    # The model's tokenizer would take a second to load. In this one, 256 is a special token.
    LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[256]>", source), log_level=0).compute_bitmask()


def _main() -> None:
    limits = {resource.RLIMIT_CPU: _CPU_SECONDS, resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    _main()
