"""The time of a step that verifies four proposed tokens, beside a plain one: one stream, dummy weights."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.shapes import SHAPES, write_model
from minisgl import LLM, SamplingParams


def compare(llm: LLM) -> dict[str, float]:
    """The model is made to repeat itself, so every proposal stands, and the host's wait is in the time."""
    assert llm._engine and llm._engine.speculation
    speculation = llm._engine.speculation
    totals, figures = llm._engine.scheduler.totals, {}
    for proposed in (0, 4, 0, 4):  # the first two warm up
        speculation.capacity = replace(speculation.capacity, max_proposals=proposed)
        steps, start = totals.steps, time.perf_counter()
        llm.generate([[1] * 128], SamplingParams(logit_bias={1: 100}, max_tokens=512))
        steps = totals.steps - steps
        figures[f"ms_with_{proposed}"] = round(1000 * (time.perf_counter() - start) / steps, 3)
        figures[f"steps_with_{proposed}"] = steps
    return figures | {"ratio": round(figures["ms_with_4"] / figures["ms_with_0"], 3)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verification", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    with tempfile.TemporaryDirectory() as folder:
        write_model(SHAPES[parser.parse_args().shape], Path(folder))
        llm = LLM(folder, dummy_weight=True, speculative_algorithm="ngram")
    print(json.dumps(compare(llm)))


if __name__ == "__main__":
    main()
