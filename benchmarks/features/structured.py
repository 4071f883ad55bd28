"""What a JSON schema costs: 16 streams over HTTP with and without one, at equal output lengths."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

_STREAMS, _TOKENS, _REPEATS = 16, 256, 3
_PERSON: dict[str, Any] = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
# Random weights seldom end a string of free length, where masks are cheapest. With bounds, they must go
# through all the structure. Both lists are too long to end within the tokens allowed.
_FREE_STRINGS = {"name": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}}
_SCHEMAS = {
    name: {
        "type": "array",
        "items": _PERSON | {"properties": _PERSON["properties"] | changes},
        "minItems": 100,
    }
    for name, changes in (("free strings", _FREE_STRINGS), ("bounded strings", {}))
}


async def _tokens_per_second(session: aiohttp.ClientSession, url: str, fields: dict[str, Any]) -> float:
    async def stream(index: int) -> None:
        body = {"prompt": f"List {index} of people:", "max_tokens": _TOKENS, "temperature": 0.6, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            last = (await response.text()).split("\n\ndata: ")[-2]
        if json.loads(last).get("usage", {}).get("completion_tokens") != _TOKENS:
            raise SystemExit(f"a stream ended early: {last}")

    start = time.perf_counter()
    await asyncio.gather(*map(stream, range(_STREAMS)))
    return _STREAMS * _TOKENS / (time.perf_counter() - start)


async def _compare(url: str) -> None:
    cases: dict[str, dict[str, Any]] = {"no schema": {"ignore_eos": True}}
    for name, schema in _SCHEMAS.items():
        cases[name] = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
        }
    speeds: list[float] = []
    async with aiohttp.ClientSession() as session:
        for name, fields in cases.items():
            _, *warm = [await _tokens_per_second(session, url, fields) for _ in range(1 + _REPEATS)]
            speeds.append(statistics.median(warm))
            print(
                json.dumps(
                    {"case": name, "tok/s": round(speeds[-1]), "kept": round(speeds[-1] / speeds[0], 3)}
                )
            )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.structured", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:1919")
    asyncio.run(_compare(parser.parse_args(argv).url))


if __name__ == "__main__":
    main()
