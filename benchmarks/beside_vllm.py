"""Time minisgl and then vLLM on one shape, each in a process of its own, and print minisgl's gain."""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.shapes import SHAPES


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beside_vllm", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only", default="batch,single,small,prefix,long,ttft-8k", help="workloads to run")
    parser.add_argument("--python", default=sys.executable, help="that of an environment with vLLM")
    parser.add_argument("--kwargs", default="{}", help="keywords for minisgl's LLM, as a JSON object")
    parser.add_argument("--vllm-kwargs", default="{}", help="the same for vLLM's")
    arguments = parser.parse_args(argv)
    work = arguments.shape, "--only", arguments.only
    ours = _seconds(sys.executable, *work, "--kwargs", arguments.kwargs)
    theirs = _seconds(arguments.python, *work, "--engine", "vllm", "--kwargs", arguments.vllm_kwargs)
    for name, seconds in ours.items():
        row = {"workload": name, "minisgl_s": seconds, "vllm_s": theirs[name]}
        print(json.dumps(row | {"gain": round(theirs[name] / seconds, 3)}))


def _seconds(python: str, *words: str) -> dict[str, float]:
    """Each engine has a process of its own, so that it finds the whole card free."""
    done = subprocess.run([python, "-m", "benchmarks.offline", *words], stdout=subprocess.PIPE, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b'{"model"')]
    return {row["workload"]: row["s"] for row in rows}


if __name__ == "__main__":
    main()
