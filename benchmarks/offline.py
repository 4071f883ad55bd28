"""Time minisgl, or vLLM, through `LLM.generate`, and print one JSON line for each workload."""

import argparse
import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import minisgl
from benchmarks.roofline import card_here, least_seconds
from benchmarks.shapes import SHAPES, write_model
from benchmarks.workloads import WORKLOADS, Lengths, Workload

_DUMMY_CONTEXT = 16_384
_HIGHEST_TOKEN = 10_000
_TEMPERATURE = 0.6

Timer = Callable[[Workload, random.Random], float]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    longest = max(sum(lengths) for name in arguments.only for lengths in WORKLOADS[name].requests)
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"model": arguments.model}
        if shape := SHAPES.get(arguments.model):
            write_model(shape, Path(folder))
            keywords = {
                "model": folder,
                "load_format": "dummy",
                "max_model_len": max(_DUMMY_CONTEXT, longest),
            }
        start = _start_vllm if arguments.engine == "vllm" else _start_minisgl
        try:
            launched = time.perf_counter()
            with start(keywords | arguments.kwargs) as timer:
                _benchmark(arguments.model, timer, arguments.only, launched)
        except minisgl.StartupError as error:
            sys.exit(f"error: {error}")


@contextmanager
def _start_minisgl(keywords: dict[str, Any]) -> Iterator[Timer]:
    with minisgl.LLM(**keywords) as llm:  # the first use of `LLM` imports torch, which belongs to the start
        yield functools.partial(time_once, llm)


@contextmanager
def _start_vllm(keywords: dict[str, Any]) -> Iterator[Timer]:
    import vllm

    llm = vllm.LLM(**keywords)

    def timer(workload: Workload, rng: random.Random) -> float:
        prompts, params = _draw(workload, rng, len(llm.get_tokenizer()))
        given = [{"prompt_token_ids": one} for one in prompts], [vllm.SamplingParams(**one) for one in params]
        return _timed(
            workload, lambda: [one.outputs[0].token_ids for one in llm.generate(*given, use_tqdm=False)]
        )

    yield timer


def _benchmark(model: str, timer: Timer, names: list[str], launched: float) -> None:
    def report(name: str, figures: dict[str, Any]) -> None:
        print(json.dumps({"model": model, "workload": name} | figures), flush=True)

    rng = random.Random(1)
    timer(Workload((Lengths(16, 4),)), rng)
    report("start", {"s": round(time.perf_counter() - launched, 1)})
    for name in names:
        workload = WORKLOADS[name]
        try:
            timer(workload.warm_up(), rng)
            seconds = statistics.median(timer(workload, rng) for _ in range(workload.repeats))
        except minisgl.RequestError as error:  # a real model's context may be too short for it
            report(name, {"skipped": str(error)})
            continue
        figures = {"s": round(seconds, 4), "tok/s": round(workload.output_tokens / seconds, 1)}
        if model in SHAPES:
            figures["of_roofline"] = round(least_seconds(SHAPES[model], workload, card_here()) / seconds, 3)
        report(name, figures)


def time_once(
    llm: "minisgl.LLM", workload: Workload, rng: random.Random, adapters: Sequence[str] = ()
) -> float:
    """The seconds that minisgl takes for a workload. The requests take the adapters in turn."""
    prompts, params = _draw(workload, rng, len(llm.tokenizer))
    given = prompts, [minisgl.SamplingParams(**one) for one in params]
    lora = [adapters[index % len(adapters)] if adapters else None for index in range(len(prompts))]
    return _timed(workload, lambda: [one["token_ids"] for one in llm.generate(*given, lora=lora)])


def _draw(
    workload: Workload, rng: random.Random, vocab_size: int
) -> tuple[list[list[int]], list[dict[str, Any]]]:
    """Prompts are new on every call, so that no repeat gains from the prefix cache."""

    def tokens(count: int) -> list[int]:
        return [rng.randint(1, min(_HIGHEST_TOKEN, vocab_size - 1)) for _ in range(count)]

    prefix = tokens(workload.shared_prefix)
    sampling = {
        "temperature": _TEMPERATURE,
        "top_k": workload.top_k,
        "top_p": workload.top_p,
        "ignore_eos": True,
    }
    prompts = [prefix + tokens(request.prompt - len(prefix)) for request in workload.requests]
    return prompts, [sampling | {"max_tokens": request.output} for request in workload.requests]


def _timed(workload: Workload, generate: Callable[[], list[Sequence[int]]]) -> float:
    began = time.perf_counter()
    outputs = generate()
    seconds = time.perf_counter() - began
    if (made := sum(map(len, outputs))) != workload.output_tokens:
        raise minisgl.RequestError(f"only {made} of {workload.output_tokens} tokens fit in the context")
    return seconds


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("model", help=f"a shape with dummy weights ({', '.join(SHAPES)}), folder or hub id")
    parser.add_argument("--only", default=",".join(WORKLOADS), help="workloads to run (default: %(default)s)")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="keywords for LLM, as a JSON object")
    parser.add_argument("--engine", choices=("minisgl", "vllm"), default="minisgl")
    arguments = parser.parse_args(argv)
    arguments.only = arguments.only.split(",")
    if not set(arguments.only) <= WORKLOADS.keys():
        parser.error(f"--only takes names from {', '.join(WORKLOADS)}")
    if not isinstance(arguments.kwargs, dict):
        parser.error("""--kwargs takes a JSON object, such as '{"page_size": 16}'""")
    return arguments


if __name__ == "__main__":
    main()
