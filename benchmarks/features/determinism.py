"""Count the different results that one seeded request gets amid random traffic, with dummy weights."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.shapes import SHAPES, write_model
from minisgl import LLM, SamplingParams


def count_results(llm: LLM, runs: int) -> dict[str, int]:
    """Each batch has another size, and holds the request at a random place. Its prefix is often cached."""
    rng = random.Random(0)
    prompt, params = rng.choices(range(1, 256), k=300), SamplingParams(1.0, seed=7, max_tokens=24, logprobs=2)
    results = []
    for _ in range(runs):
        count = int(rng.expovariate(1 / 12))
        prompts = [rng.choices(range(1, 256), k=rng.randint(1, 150)) for _ in range(count)]
        all_params = [SamplingParams(1.0, max_tokens=rng.randint(1, 24)) for _ in range(count)]
        place = rng.randint(0, count)
        prompts.insert(place, prompt)
        all_params.insert(place, params)
        if rng.random() < 0.5 and llm._engine:
            llm._engine.scheduler.flush_cache()
        results.append(llm.generate(prompts, all_params)[place])
    return {
        "runs": runs,
        "different_tokens": len({str(result["token_ids"]) for result in results}),
        "different_logprobs": len({str(result["logprobs"]) for result in results}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.determinism", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--kwargs", type=json.loads, default={}, help="keywords for LLM, as a JSON object")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(SHAPES[arguments.shape], Path(folder))
        llm = LLM(folder, dummy_weight=True, **arguments.kwargs)
    print(json.dumps(count_results(llm, arguments.runs)))


if __name__ == "__main__":
    main()
