"""Time minisgl beside llama.cpp on a CPU: streams of 128 tokens in and 128 out, prefill included."""

import argparse
import json
import random
import statistics
import subprocess
from collections.abc import Sequence

import torch

from benchmarks.offline import time_once
from benchmarks.workloads import Lengths, Workload
from minisgl import LLM

_LENGTHS, _ROUNDS = Lengths(128, 128), 3


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beside_llama_cpp", description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("gguf", help="the same model, converted with --outtype f16")
    parser.add_argument("--program", default="llama-batched-bench")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    arguments, rng = parser.parse_args(argv), random.Random(1)
    with LLM(arguments.model, device="cpu") as llm:
        for count in arguments.streams:
            workload = Workload((_LENGTHS,) * count)
            time_once(llm, workload.warm_up(), rng)
            # They take turns, because a shared machine's speed drifts.
            rounds = [
                (time_once(llm, workload, rng), _their_seconds(arguments.program, arguments.gguf, count))
                for _ in range(_ROUNDS)
            ]
            ours, theirs = (
                workload.output_tokens / statistics.median(one) for one in zip(*rounds, strict=True)
            )
            row = {"streams": count, "minisgl": round(ours, 1), "llama.cpp": round(theirs, 1)}
            print(json.dumps(row | {"gain": round(ours / theirs, 2)}), flush=True)


def _their_seconds(program: str, gguf: str, streams: int) -> float:
    options = {"-m": gguf, "-npp": _LENGTHS.prompt, "-ntg": _LENGTHS.output, "-npl": streams}
    options |= {"-c": 2 * streams * sum(_LENGTHS), "-t": torch.get_num_threads(), "--output-format": "jsonl"}
    words = [str(word) for pair in options.items() for word in pair]
    lines = subprocess.run([program, *words], capture_output=True, check=True).stdout.splitlines()
    return float(next(json.loads(line) for line in lines if line.startswith(b"{"))["t"])


if __name__ == "__main__":
    main()
