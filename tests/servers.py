"""A real server, started as a user starts it."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parent.parent
PATIENCE = 180  # seconds; only a failing test waits this long


def wait_until(condition, what):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """`with Server(folder, "--num-pages", 512) as server: server.http.post("/v1/completions", json=...)`

    With `wait=False`, the block starts while the model still loads. Other keywords go to `Popen`.
    """

    def __init__(self, model_path, *flags, env=None, wait=True, **popen):
        self.command = [sys.executable, "-m", "minisgl", "--model-path", model_path, "--port", 0, *flags]
        paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        # A tiny model gains nothing from more threads, and on a busy machine they wait for each other.
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | (env or {})
        self.wait = wait
        self.popen = popen

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            self._log_path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "log"
            with self._log_path.open("ab") as log:
                self.process = subprocess.Popen(
                    list(map(str, self.command)),
                    env=self.env,
                    start_new_session=True,  # so that a test can signal its group, as Ctrl-C does
                    **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | self.popen,
                )
            self._cleanup.callback(self.stop)
            if self.wait:
                self.wait_until_ready()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def log(self):
        """Standard output and standard error so far."""
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_exited, f"the server exited with {self.process.returncode}:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the log")

    def wait_until_ready(self):
        self.url = self.wait_for_log(r"Ready at (http://\S+)\n")[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self._cleanup.callback(self.http.close)

    def children(self, role=None):
        """As psutil processes. A child's role is its last argument."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if role is None or child.cmdline()[-1:] == [role]:
                    found.append(child)
        return found

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise
