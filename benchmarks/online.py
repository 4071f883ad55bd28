"""Stream chat completions from a running server, with Poisson arrivals, and print latency percentiles."""

import argparse
import asyncio
import itertools
import json
import random
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.shapes import word

try:
    import aiohttp
except ModuleNotFoundError:
    sys.exit('error: the online benchmark needs aiohttp; in the checkout, run: pip install ".[bench]"')

_SILENCE_SECONDS = 600


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Arrival:
    second: float
    prompt: str
    max_tokens: int


def draw_arrivals(count: int, rate: float, long_prompt: int, seed: int) -> list[Arrival]:
    """Every tenth prompt is long, to show what a prefill does to the streams that are already running."""
    rng = random.Random(seed)
    arrivals, second = [], 0.0
    for number in range(1, count + 1):
        length = rng.randint(100, 1024) if number % 10 else long_prompt
        prompt = " ".join(word(rng.randint(2, 10_000)) for _ in range(length))
        max_tokens = rng.randint(100, 400)
        if rate:
            second += rng.expovariate(rate)
        arrivals.append(Arrival(second, prompt, max_tokens))
    return arrivals


async def measure(url: str, arrivals: list[Arrival]) -> dict[str, Any]:
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),  # a cap on connections would queue requests in the client
        timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS),
    ) as session:
        async with session.get("/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        began = time.perf_counter()
        streams = await asyncio.gather(*(_chunk_times(session, model, arrival) for arrival in arrivals))
        seconds = time.perf_counter() - began
    tokens = sum(arrival.max_tokens for arrival in arrivals)
    return {
        "tok/s": round(tokens / seconds),
        "chunks/token": round(sum(map(len, streams)) / tokens, 2),
        "ttft_ms": _percentiles(times[0] for times in streams if times),
        "gap_ms": _percentiles(b - a for times in streams for a, b in itertools.pairwise(times)),
        "total_ms": _percentiles(times[-1] for times in streams if times),
    }


async def _chunk_times(session: aiohttp.ClientSession, model: str, arrival: Arrival) -> list[float]:
    """Seconds from sending the request to each chunk that has text."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": arrival.prompt}],
        "stream": True,
        "temperature": 0.6,
        "max_tokens": arrival.max_tokens,
        "ignore_eos": True,
    }
    await asyncio.sleep(arrival.second)
    times, sent = [], time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        if not response.ok:
            raise ServerError(f"status {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise ServerError(chunk["error"])
            if any(choice["delta"].get("content") for choice in chunk["choices"]):
                times.append(time.perf_counter() - sent)
    return times


def _percentiles(seconds: Iterable[float]) -> dict[str, float]:
    ranked = sorted(seconds)
    shares = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999} if ranked else {}
    return {name: round(ranked[int(share * (len(ranked) - 1))] * 1000, 1) for name, share in shares.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.online",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--port", type=int, default=1919, help="of a server on 127.0.0.1")
    parser.add_argument("--requests", type=int, default=200, help="how many to send")
    parser.add_argument("--rate", type=float, default=12, help="requests a second; 0 sends all at once")
    parser.add_argument("--long", type=int, default=6000, help="words in every tenth prompt")
    parser.add_argument("--seed", type=int, default=0, help="a repeated seed hits the server's prefix cache")
    arguments = parser.parse_args(argv)
    if arguments.requests < 1 or arguments.long < 1 or arguments.rate < 0:
        parser.error("--requests and --long take 1 or more, and --rate takes 0 or more")
    arrivals = draw_arrivals(arguments.requests, arguments.rate, arguments.long, arguments.seed)
    try:
        figures = asyncio.run(measure(f"http://127.0.0.1:{arguments.port}", arrivals))
    except (aiohttp.ClientError, ServerError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps({"rate": arguments.rate} | figures))


if __name__ == "__main__":
    main()
