"""The time to the first token: for a new image, for another question about it, and for the next turn."""

import argparse
import base64
import io
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from PIL import Image

from benchmarks.launch import launched


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.features.images",
        description=__doc__,
        epilog="Any other flag goes to the server.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args(argv)
    seconds, usages = defaultdict(list), {}
    with launched(arguments.model, *flags) as client:
        for seed in range(arguments.rounds):
            for name, messages in _chats(_picture(seed, arguments.size)).items():
                began = time.perf_counter()
                reply = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
                seconds[name].append(time.perf_counter() - began)
                usages[name] = reply.raise_for_status().json()["usage"]
    for name, usage in usages.items():
        figures = {
            "ttft_ms": round(1000 * statistics.median(seconds[name])),
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        }
        print(json.dumps({"workload": name} | figures))


def _picture(seed: int, size: tuple[int, int]) -> str:
    """A JPEG of random patches of colour, as a data URL."""
    patches = Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(3 * 32 * 32))
    patches.resize(size).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _chats(url: str) -> dict[str, list[dict[str, Any]]]:
    def asking(question: str) -> dict[str, Any]:
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        return {"role": "user", "content": parts}

    first = asking("What is in this picture?")
    return {
        "new image": [first],
        "another question": [asking("Which colours are there?")],
        "next turn": [
            first,
            {"role": "assistant", "content": "Patches."},
            {"role": "user", "content": "How many?"},
        ],
    }


if __name__ == "__main__":
    main()
