"""Compare a GPU's peak memory with the plan, through the largest steps and a full KV cache."""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

from benchmarks import large_models
from benchmarks.shapes import SHAPES, write_model
from minisgl import LLM, SamplingParams
from minisgl.core.plan import StepPlan
from minisgl.worker.memory.plan import GIB, MemoryPlan
from minisgl.worker.worker import Worker

_POLL_SECONDS = 0.005


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability.gpu_memory", description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, *large_models.MODELS])
    parser.add_argument("--layers", type=int, help="keep only the first so many of a large model's")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="keywords for LLM, as a JSON object")
    arguments = parser.parse_args(argv)
    least_free = torch.cuda.mem_get_info()[0]  # the driver's count, which misses nothing
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(_strain, arguments.shape, arguments.layers, arguments.kwargs)
        while wait([work], _POLL_SECONDS).not_done:
            least_free = min(least_free, torch.cuda.mem_get_info()[0])
    plan, preemptions = work.result()
    planned, peak = sum(plan.parts.values()), plan.budget.free_bytes - least_free
    stored = plan.parts["weights"] + plan.parts["KV"] + plan.parts.get("states", 0)
    sizes = {"planned": planned, "peak": peak, "other_planned": planned - stored, "other_peak": peak - stored}
    figures = {f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items()}
    print(json.dumps(figures | {"context": plan.capacity.max_seq_len, "preemptions": preemptions}))


def used_bytes() -> int:
    """The GPU's memory in use, by the driver's count. PyTorch's own leaves out the weights and the cache."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def _strain(shape: str, layers: int | None, keywords: dict[str, object]) -> tuple[MemoryPlan, int]:
    with tempfile.TemporaryDirectory() as folder:
        if shape in SHAPES:
            write_model(SHAPES[shape], Path(folder))
        else:
            large_models.write_model(shape, Path(folder), layers)
        llm = LLM(folder, dummy_weight=True, **keywords)
    assert llm._engine and isinstance(llm._engine.executor, Worker)
    worker = llm._engine.executor
    capacity, rng = worker.capacity, random.Random(0)
    share = capacity.num_pages * capacity.page_size // capacity.num_slots
    params = SamplingParams(1.0, top_p=0.9, repetition_penalty=1.1, max_tokens=64, ignore_eos=True)
    # Prompts and outputs together are more than the pool holds, so every page is used.
    llm.generate([rng.choices(range(1, 10_000), k=share - 48) for _ in range(capacity.num_slots)], params)
    llm.generate(rng.choices(range(1, 10_000), k=2 * capacity.max_prefill_tokens), params)
    # A chunk and a decode row at the very end of the context, without the hours that lead there.
    chunk, context = min(capacity.max_prefill_tokens, capacity.max_seq_len), capacity.max_seq_len
    worker.submit(StepPlan([0], [chunk], [context], [1] * chunk, num_sampled=1))
    worker.submit(StepPlan([0], [1], [context], num_decodes=1, num_sampled=1))
    worker.drain()
    return worker.memory, llm._engine.scheduler.totals.preemptions


if __name__ == "__main__":
    main()
