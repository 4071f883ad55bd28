"""Send many requests to a tiny model's server, and print its resident memory along the way."""

import argparse
import asyncio
import json
import random
from collections.abc import Sequence

import aiohttp

from benchmarks.reliability.chaos import CLIENTS, MIXED_HELP, complete, random_body, tiny_server
from benchmarks.reliability.footprint import resident_gb

_ROUNDS = 10  # the first is the warm-up


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--mixed", action="store_true", help=MIXED_HELP)
    arguments = parser.parse_args(argv)
    with tiny_server(1, arguments.mixed) as (url, server):
        sizes = asyncio.run(_run(url, server.pid, arguments.requests // _ROUNDS, arguments.mixed))
    print(json.dumps({"resident_gb": sizes, "growth_percent": round(100 * (max(sizes) / sizes[0] - 1), 1)}))


async def _run(url: str, pid: int, per_round: int, mixed: bool) -> list[float]:
    rng, sizes = random.Random(0), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=CLIENTS)) as session:
        for _ in range(_ROUNDS):
            texts = await asyncio.gather(
                *(complete(session, random_body(rng, mixed)) for _ in range(per_round))
            )
            if None in texts:
                raise SystemExit("error: a request failed")
            sizes.append(resident_gb(pid))
    return sizes


if __name__ == "__main__":
    main()
