"""Starts a server for a benchmark, and reads its log."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

_POLL_SECONDS = 0.1


@contextmanager
def launched(model: str, *flags: str) -> Iterator[httpx.Client]:
    """Yields a client once the server is ready, and stops the server afterwards."""
    command = [sys.executable, "-P", "-m", "minisgl", model, *flags, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            url = wait_for_line(r"Ready at (http://\S+)\n", server, Path(log.name))[1]
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def wait_for_line(pattern: str, server: subprocess.Popen[bytes], log: Path) -> re.Match[str]:
    while not (found := re.search(pattern, log.read_text(errors="replace"))):
        if server.poll() is not None:
            sys.exit(log.read_text(errors="replace"))
        time.sleep(_POLL_SECONDS)
    return found
