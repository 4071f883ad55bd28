"""Output tokens a second of any OpenAI-compatible server on this machine, for a fixed number of streams."""

import argparse
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

# Each is one token in common vocabularies. The request makes a small model talk until it is cut off.
_WORDS = (
    "river",
    "stone",
    "night",
    "house",
    "horse",
    "bread",
    "storm",
    "child",
    "king",
    "road",
    "fire",
    "ship",
)
_REQUEST = "Write a very long story, of many chapters, that uses these words:"
_PROMPT_WORDS, _OUTPUT_TOKENS = 83, 128  # with SmolLM2's chat template, a prompt has 128 tokens


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    parser.add_argument("model", help="the name that the server knows")
    parser.add_argument("--port", type=int, default=1919)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    arguments, rng = parser.parse_args(argv), random.Random(0)

    def ask(max_tokens: int = _OUTPUT_TOKENS) -> dict[str, int]:
        content = " ".join([_REQUEST, *rng.choices(_WORDS, k=_PROMPT_WORDS)])
        body = {"model": arguments.model, "messages": [{"role": "user", "content": content}]}
        with closing(HTTPConnection("127.0.0.1", arguments.port)) as connection:
            request = json.dumps(body | {"max_tokens": max_tokens, "temperature": 0})
            connection.request("POST", "/v1/chat/completions", request, {"Content-Type": "application/json"})
            return json.load(connection.getresponse())["usage"]

    ask(max_tokens=4)
    for count in arguments.streams:
        began = time.perf_counter()
        with ThreadPoolExecutor(count) as threads:
            usages = [future.result() for future in [threads.submit(ask) for _ in range(count)]]
        made = sum(usage["completion_tokens"] for usage in usages)
        figures = {"streams": count, "prompt_tokens": usages[0]["prompt_tokens"], "output_tokens": made}
        print(json.dumps(figures | {"tok/s": round(made / (time.perf_counter() - began), 1)}), flush=True)


if __name__ == "__main__":
    main()
