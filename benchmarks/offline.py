"""Time the engine through `LLM.generate`, and print one JSON line for each workload."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import minisgl
from benchmarks.roofline import least_seconds
from benchmarks.shapes import SHAPES, write_model
from benchmarks.workloads import WORKLOADS, Lengths, Workload

_DUMMY_CONTEXT = 16_384
_HIGHEST_TOKEN = 10_000
_TEMPERATURE = 0.6


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"model_path": arguments.model}
        if shape := SHAPES.get(arguments.model):
            write_model(shape, Path(folder))
            keywords = {"model_path": folder, "dummy_weight": True, "max_seq_len_override": _DUMMY_CONTEXT}
        try:
            _benchmark(arguments.model, keywords | arguments.kwargs, arguments.only)
        except minisgl.StartupError as error:
            sys.exit(f"error: {error}")


def _benchmark(model: str, keywords: dict[str, Any], names: list[str]) -> None:
    def report(name: str, figures: dict[str, Any]) -> None:
        print(json.dumps({"model": model, "workload": name} | figures), flush=True)

    rng = random.Random(1)
    launched = time.perf_counter()
    with minisgl.LLM(**keywords) as llm:  # the first use of `LLM` imports torch, which belongs to the start
        time_once(llm, Workload((Lengths(16, 4),)), rng)
        report("start", {"s": round(time.perf_counter() - launched, 1)})
        for name in names:
            workload = WORKLOADS[name]
            try:
                time_once(llm, workload.warm_up(), rng)
                seconds = statistics.median(time_once(llm, workload, rng) for _ in range(workload.repeats))
            except minisgl.RequestError as error:  # a real model's context may be too short for it
                report(name, {"skipped": str(error)})
                continue
            figures = {"s": round(seconds, 4), "tok/s": round(workload.output_tokens / seconds, 1)}
            if model in SHAPES:
                figures["of_roofline"] = round(least_seconds(SHAPES[model], workload) / seconds, 3)
            report(name, figures)


def time_once(
    llm: "minisgl.LLM", workload: Workload, rng: random.Random, adapters: Sequence[str] = ()
) -> float:
    """Prompts are new on every call, so that no repeat gains from the prefix cache. Adapters take turns."""
    highest = min(_HIGHEST_TOKEN, len(llm.tokenizer) - 1)
    prefix = [rng.randint(1, highest) for _ in range(workload.shared_prefix)]
    prompts, params = [], []
    for request in workload.requests:
        prompts.append(prefix + [rng.randint(1, highest) for _ in range(request.prompt - len(prefix))])
        params.append(
            minisgl.SamplingParams(
                temperature=_TEMPERATURE,
                top_k=workload.top_k,
                top_p=workload.top_p,
                max_tokens=request.output,
                ignore_eos=True,
            )
        )
    lora = [adapters[index % len(adapters)] if adapters else None for index in range(len(prompts))]
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, lora=lora)
    seconds = time.perf_counter() - began
    if (made := sum(len(output["token_ids"]) for output in outputs)) != workload.output_tokens:
        raise minisgl.RequestError(f"only {made} of {workload.output_tokens} tokens fit in the context")
    return seconds


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("model", help=f"a shape with dummy weights ({', '.join(SHAPES)}), folder or hub id")
    parser.add_argument("--only", default=",".join(WORKLOADS), help="workloads to run (default: %(default)s)")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="keywords for LLM, as a JSON object")
    arguments = parser.parse_args(argv)
    arguments.only = arguments.only.split(",")
    if not set(arguments.only) <= WORKLOADS.keys():
        parser.error(f"--only takes names from {', '.join(WORKLOADS)}")
    if not isinstance(arguments.kwargs, dict):
        parser.error("""--kwargs takes a JSON object, such as '{"page_size": 16}'""")
    return arguments


if __name__ == "__main__":
    main()
