"""Launch a server, and print how long it takes to start and how much host memory it holds."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.launch import wait_for_line

_POLL_SECONDS = 0.1
_REPLY_SECONDS = 1800
_LONG_PROMPT = 8192
_OUTPUT_TOKENS = 8
_CROWD = 256  # the server's default for requests that run at once


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reliability.footprint",
        description=__doc__,
        epilog="Any other flag goes to the server.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder or a hub id")
    arguments, flags = parser.parse_known_args(argv)
    command = [sys.executable, "-P", "-m", "minisgl", arguments.model, *flags, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log:
        launched = time.perf_counter()
        with subprocess.Popen(command, stderr=log) as server:
            try:
                print(json.dumps(_measure(server, Path(log.name), launched)))
            finally:
                server.terminate()


def _measure(server: subprocess.Popen[bytes], log: Path, launched: float) -> dict[str, float]:
    port = int(wait_for_line(r"Ready at http://\S+:(\d+)\n", server, log)[1])
    figures = {"ready_s": round(time.perf_counter() - launched, 1)}
    _complete(port, [[1]], max_tokens=1)
    figures["first_token_s"] = round(time.perf_counter() - launched, 1)
    figures["idle_gb"] = resident_gb(server.pid)

    pool, context = map(int, wait_for_line(r"KV .* for (\d+) tokens .* context (\d+)", server, log).groups())
    rng, room = random.Random(0), context - _OUTPUT_TOKENS

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(1, 256), k=min(length, room)) for _ in range(count)]

    def load() -> None:
        _complete(port, prompts(1, _LONG_PROMPT), _OUTPUT_TOKENS)
        _complete(port, prompts(_CROWD, pool // _CROWD + 1), _OUTPUT_TOKENS)  # writes to every KV page

    with ThreadPoolExecutor(1) as thread:
        figures["peak_gb"] = _peak_gb(server.pid, thread.submit(load))
    return figures | {"after_gb": resident_gb(server.pid), "kv_tokens": pool}


def _complete(port: int, prompts: list[list[int]], max_tokens: int) -> None:
    body = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True}
    with closing(HTTPConnection("127.0.0.1", port, timeout=_REPLY_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"error: status {response.status}: {response.read().decode()}")


def _peak_gb(pid: int, work: Future[Any]) -> float:
    peak = resident_gb(pid)
    while wait([work], _POLL_SECONDS).not_done:
        peak = max(peak, resident_gb(pid))
    work.result()
    return peak


def resident_gb(pid: int) -> float:
    """Of a process and its children. A library that several have loaded counts in each."""
    server = psutil.Process(pid)
    return round(
        sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 1e9, 3
    )


if __name__ == "__main__":
    main()
