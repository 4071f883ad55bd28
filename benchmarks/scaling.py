"""Check that time and memory grow no faster than the work: ten times the queue, and four times the prompt."""

import argparse
import json
import random
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.offline import time_once
from benchmarks.reliability.gpu_memory import used_bytes
from benchmarks.roofline import card_here, least_seconds
from benchmarks.shapes import SHAPES, write_model
from benchmarks.workloads import Lengths, Workload
from minisgl import LLM

_CASES = (
    (256, Lengths(128, 128)),
    (2560, Lengths(128, 128)),
    (1, Lengths(8192, 64)),
    (1, Lengths(32768, 64)),
)
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    shape, rng = SHAPES[parser.parse_args(argv).shape], random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        write_model(shape, Path(folder))
        llm = LLM(folder, dummy_weight=True)
    with llm:
        assert llm._engine
        totals = llm._engine.scheduler.totals
        for count, lengths in _CASES:
            workload, steps_before = Workload((lengths,) * count), totals.steps
            seconds = time_once(llm, workload, rng)
            steps = totals.steps - steps_before
            figures = {
                "requests": count,
                "prompt": lengths.prompt,
                "s": round(seconds, 3),
                "ms/step": round(1000 * seconds / steps, 2),
                "of_roofline": round(least_seconds(shape, workload, card_here()) / seconds, 3),
                "host_peak_gb": round(
                    resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9, 2
                ),
                "gpu_gb": round(used_bytes() / 1e9, 2) if torch.cuda.is_available() else None,
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
