"""Send mixed requests while workers are killed and frozen, and check that none is lost or changed."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.launch import wait_for_line
from benchmarks.reliability import mixed_model
from benchmarks.shapes import Shape, write_model

TINY = Shape(hidden_size=32, layers=1, heads=2, kv_heads=1, head_dim=16, mlp_size=32, vocab_size=300)
_FLAGS = "--dummy-weight --device cpu --dtype float32 --num-pages 1024 --step-timeout 3 --port 0"
CLIENTS = 24
MIXED_HELP = "serve a hybrid model, and send images and adapters too"
_LONGEST_WAIT = aiohttp.ClientTimeout(total=240)  # a request that takes longer counts as lost


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability.chaos", description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mixed", action="store_true", help=MIXED_HELP)
    arguments = parser.parse_args(argv)
    with tiny_server(arguments.tp, arguments.mixed) as (url, server):
        report, workers = asyncio.run(_run(url, arguments))
        processes = [*workers, *server.children(recursive=True)]
    _, alive = psutil.wait_procs(processes, timeout=5)
    report["processes_left"] = sum(process.status() != psutil.STATUS_ZOMBIE for process in alive)
    print(json.dumps(report))
    if report["restarts"] < arguments.faults:
        sys.exit(f"only {report['restarts']} of {arguments.faults} faults led to a restart; raise --requests")
    if any(report[name] for name in ("changed", "failed", "kv_tokens_held", "processes_left")):
        sys.exit(1)


@contextlib.contextmanager
def tiny_server(ranks: int, mixed: bool) -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as sink:
        command = [sys.executable, "-P", "-m", "minisgl", folder, *_FLAGS.split(), "--tp", str(ranks)]
        if mixed:
            command += mixed_model.write(Path(folder))
        else:
            write_model(TINY, Path(folder))
        # A tiny model gains nothing from more threads, and on a busy machine they wait for each other.
        with subprocess.Popen(command, stderr=sink, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
            try:
                yield wait_for_line(r"Ready at (\S+)\n", server, log)[1], psutil.Process(server.pid)
            finally:
                server.terminate()


async def _run(url: str, arguments: argparse.Namespace) -> tuple[dict[str, int], list[psutil.Process]]:
    rng = random.Random(arguments.seed)
    bodies = [random_body(rng, arguments.mixed) for _ in range(arguments.requests)]
    outcomes = Counter(equal=0, changed=0, failed=0, disconnected=0)
    turns, seen = asyncio.Semaphore(CLIENTS), []

    async with aiohttp.ClientSession(url, timeout=_LONGEST_WAIT) as session:

        async def calmly(body: dict[str, Any]) -> str | None:
            async with turns:
                return await complete(session, body)

        async def amid_faults(body: dict[str, Any], expected: str | None, patience: float | None) -> None:
            async with turns:
                try:
                    text = await asyncio.wait_for(complete(session, body), patience)
                    outcomes["failed" if text is None else "equal" if text == expected else "changed"] += 1
                except TimeoutError:
                    outcomes["disconnected" if patience else "failed"] += 1

        async def make_faults() -> None:
            for fault in range(arguments.faults):
                due = (fault + 1) * len(bodies) // (arguments.faults + 1)
                while outcomes.total() < due or await _metric(session, "worker_restarts_total") < fault:
                    await asyncio.sleep(0.02)
                while not (workers := await _workers(session)):
                    await asyncio.sleep(0.02)
                seen.extend(workers)
                victim = rng.choice(workers)
                victim.suspend() if fault % 2 else victim.kill()

        expected = await asyncio.gather(*map(calmly, bodies))
        await session.post("/flush_cache")
        patiences = [rng.uniform(0.001, 0.1) if rng.random() < 0.1 else None for _ in bodies]
        faults = asyncio.create_task(make_faults())
        await asyncio.gather(*map(amid_faults, bodies, expected, patiences))
        faults.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await faults
        await calmly(bodies[0])  # it waits out the last restart
        await asyncio.sleep(1)  # for the gauges to follow
        restarts, held = [
            await _metric(session, name) for name in ("worker_restarts_total", "kv_tokens_in_use")
        ]
    return {**outcomes, "restarts": restarts, "kv_tokens_held": held}, seen


def random_body(rng: random.Random, mixed: bool) -> dict[str, Any]:
    shared = [rng.randrange(1, 4)] * rng.choice([0, 40])
    body = {
        "prompt": shared + [rng.randrange(1, TINY.vocab_size) for _ in range(rng.randint(1, 80))],
        "max_tokens": rng.randint(1, 60),
        "seed": rng.randrange(2**31),
        "temperature": rng.choice([0, 0.7, 1]),
        "top_k": rng.choice([-1, 20]),
        "frequency_penalty": rng.choice([0, 0.5]),
        "stop": rng.choice([None, "t17"]),
        "stream": rng.random() < 0.7,
    }
    return mixed_model.as_chat(body, rng) if mixed else body


async def complete(session: aiohttp.ClientSession, body: dict[str, Any]) -> str | None:
    """The text, or None unless the request ended well, and exactly once."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(path, json=body) as response:
        reply = await response.text()
    events = re.findall(r"^data: (\{.*)", reply, re.MULTILINE) if body["stream"] else [reply]
    choices = [choice for event in events for choice in json.loads(event).get("choices", ())]
    endings = [index for index, choice in enumerate(choices) if choice["finish_reason"]]
    return "".join(map(_text_of, choices)) if endings == [len(choices) - 1] else None


def _text_of(choice: dict[str, Any]) -> str:
    return choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""


async def _metric(session: aiohttp.ClientSession, name: str) -> int:
    async with session.get("/metrics") as response:
        return int(float(re.findall(rf"^minisgl_{name} (\S+)", await response.text(), re.MULTILINE)[0]))


async def _workers(session: aiohttp.ClientSession) -> list[psutil.Process]:
    async with session.get("/server_info") as response:
        processes = (await response.json())["processes"]
    return [psutil.Process(process["pid"]) for process in processes if process["role"] == "worker"]


if __name__ == "__main__":
    main()
