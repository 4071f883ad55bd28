"""Acceptance and speed of speculation, with real weights: one greedy stream, prompt included."""

import argparse
import json
import time

from minisgl import LLM, SamplingParams
from minisgl.speculation.speculation import Speculation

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--task", choices=PROMPTS, help="run only this one")
    arguments = parser.parse_args()
    llm = LLM(
        arguments.model,
        speculative_algorithm="draft",
        speculative_draft_model_path=arguments.draft,
        num_pages=1024,
    )
    assert llm._engine
    engine, totals = llm._engine, llm._engine.scheduler.totals
    llm.generate("Hello", SamplingParams(max_tokens=8))
    for task in [arguments.task] if arguments.task else PROMPTS:
        prompt = PROMPTS[task]
        # One loaded model serves all three, so that they run back to back. An unused draft costs no time.
        for algorithm in (None, "ngram", "draft"):
            engine.speculation = Speculation(algorithm, engine.scheduler.capacity) if algorithm else None
            engine.scheduler.flush_cache()
            totals.proposed_tokens = totals.accepted_tokens = 0
            start = time.perf_counter()
            (output,) = llm.chat(
                [{"role": "user", "content": prompt}], SamplingParams(max_tokens=arguments.max_tokens)
            )
            speed = len(output["token_ids"]) / (time.perf_counter() - start)
            if algorithm is None:
                plain_speed, plain_text = speed, output["text"]
                print(json.dumps({"task": task, "text": plain_text}))  # a mere copy would flatter `ngram`
            figures = {
                "tokens": len(output["token_ids"]),
                "tok/s": round(speed, 2),
                "gain": round(speed / plain_speed, 2),
            }
            counts = {"proposed": totals.proposed_tokens, "accepted": totals.accepted_tokens}
            row = {
                "task": task,
                "algorithm": algorithm,
                **figures,
                **counts,
                "same": output["text"] == plain_text,
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
