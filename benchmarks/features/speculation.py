"""Acceptance and speed of speculation on a CPU, with real weights: one greedy stream, prompt included."""

import argparse
import dataclasses
import json
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from minisgl import LLM, SamplingParams
from minisgl.core.messages import Chat, Request, Submission, TokenOutput
from minisgl.core.plan import Masks, StepPlan, StepResult
from minisgl.engine.engine import Engine

_ALGORITHMS = (None, "ngram", "draft")
_CODE = '''def load_orders(path):
    """Read the orders from a CSV file."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row["status"] != "cancelled"]


def total_by_customer(rows):
    """Add up what each customer has spent."""
    totals = {}
    for row in rows:
        amount = float(row["price"]) * int(row["quantity"])
        totals[row["customer"]] = totals.get(row["customer"], 0) + amount
    return totals
'''
_ARTICLE = (
    "The town council voted on Tuesday to replace the old river bridge, which has been closed to lorries "
    "since an inspection found cracks in two of its piers. Building will start in March and should take "
    "eighteen months. During that time a ferry will carry people on foot and on bicycles, while cars must "
    "use the ring road, which adds about twenty minutes. Shopkeepers on the east bank fear that they will "
    "lose customers, and have asked for lower rates until the new bridge opens. The council says that "
    "repairs would cost nearly as much as a new bridge and last only ten years. Two thirds of the money "
    "comes from a national fund, and the rest from a loan."
)
# Model-written, like the code and the article.
PROMPTS = {
    "editing code": f"Add type hints to both functions in this code.\n\n```python\n{_CODE}```",
    "summarising": f"Summarise this article in three sentences.\n\n{_ARTICLE}",
    "open chat": "I have a free weekend and no plans. What could I do?",
}


class _SharedWorker:
    """Keeps one engine's results from the others. A CPU has finished a step when `submit` returns."""

    def __init__(self, worker: Any, algorithm: str | None) -> None:
        self.worker, self.capacity = worker, worker.capacity
        self.speculator = worker.speculator if algorithm == "draft" else None  # n-grams need none on a CPU
        if algorithm != "draft":
            self.capacity = replace(self.capacity, draft_cost=0)
        self.results: deque[StepResult] = deque()

    def submit(self, plan: StepPlan) -> None:
        own, self.worker.speculator = self.worker.speculator, self.speculator
        self.worker.submit(plan)
        self.worker.speculator = own
        self.results.append(self.worker.collect())

    def submit_masks(self, masks: Masks) -> None:
        raise NotImplementedError("no task has a grammar")

    def wait(self, seconds: float) -> bool:
        return bool(self.results)

    def collect(self) -> StepResult:
        return self.results.popleft()

    def drain(self) -> None:
        self.results.clear()


class _Run:
    """One algorithm's engine, on its own share of the loaded model's slots and pages."""

    def __init__(self, llm: LLM, algorithm: str | None, request: Request) -> None:
        assert llm._engine
        draft = llm.config.speculative_draft_model_path if algorithm == "draft" else None
        config = dataclasses.replace(
            llm.config, speculative_algorithm=algorithm, speculative_draft_model_path=draft
        )
        self.engine = Engine(config, _SharedWorker(llm._engine.executor, algorithm))
        scheduler, share = self.engine.scheduler, slice(_ALGORITHMS.index(algorithm), None, len(_ALGORITHMS))
        pool = scheduler.cache.pool
        scheduler.free_slots, pool.free = scheduler.free_slots[share], pool.free[share]
        self.engine.accept([request])
        self.algorithm, self.seconds = algorithm, 0.0
        self.tokens: list[int] = []

    def step(self) -> None:
        start = time.perf_counter()
        events = self.engine.step()
        self.seconds += time.perf_counter() - start
        self.tokens += [token for one in events if isinstance(one, TokenOutput) for token in one.token_ids]


def _compare(llm: LLM, task: str, max_tokens: int) -> None:
    chat = Chat([{"role": "user", "content": PROMPTS[task]}], {})
    (request,) = llm._encoder.encode(Submission(chat, SamplingParams(max_tokens=max_tokens), "task", ids=[0]))
    plain, *_ = runs = [_Run(llm, algorithm, request) for algorithm in _ALGORITHMS]
    # The one that lags goes next, so that a machine whose speed drifts is as slow for all.
    while going := [run for run in runs if not run.engine.is_idle]:
        min(going, key=lambda run: len(run.tokens)).step()
    print(json.dumps({"task": task, "text": llm.tokenizer.decode(plain.tokens)}))  # a mere copy would flatter
    for run in runs:
        totals = run.engine.scheduler.totals
        row = {
            "task": task,
            "algorithm": run.algorithm,
            "tokens": len(run.tokens),
            "tok/s": round(len(run.tokens) / run.seconds, 2),
            "gain": round(plain.seconds / run.seconds, 2),
            "proposed": totals.proposed_tokens,
            "accepted": totals.accepted_tokens,
            "same": run.tokens == plain.tokens,
        }
        print(json.dumps(row), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.speculation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--task", choices=PROMPTS, help="run only this one")
    arguments = parser.parse_args(argv)
    with LLM(
        arguments.model,
        device="cpu",
        speculative_algorithm="draft",
        speculative_draft_model_path=arguments.draft,
        num_pages=len(_ALGORITHMS) * (256 + arguments.max_tokens),  # no prompt is longer
    ) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=8))
        for task in [arguments.task] if arguments.task else PROMPTS:
            _compare(llm, task, arguments.max_tokens)


if __name__ == "__main__":
    main()
