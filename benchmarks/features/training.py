"""What a trainer pays on a GPU: the speed with adapters, and the time of an update, a sleep and a wake."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.offline import time_once
from benchmarks.reliability.gpu_memory import used_bytes
from benchmarks.shapes import SHAPES, write_model
from benchmarks.workloads import WORKLOADS
from minisgl import LLM
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import pieces_of
from minisgl.worker.worker import Worker

_ADAPTERS, _RANK = 8, 16


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.training", description=__doc__)
    parser.add_argument("shape", choices=SHAPES, help="a dense one, in bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        write_model(SHAPES[parser.parse_args(argv).shape], Path(folder))
        with LLM(folder, dummy_weight=True) as llm:
            time_workloads(llm, [])
            time_changes(llm)
        with LLM(folder, dummy_weight=True, enable_lora=True, max_loras=_ADAPTERS) as llm:
            time_workloads(llm, load_adapters(llm))


def time_workloads(llm: LLM, adapters: list[str]) -> None:
    rng = random.Random(1)
    for name in ("small", "batch"):
        time_once(llm, WORKLOADS[name].warm_up(), rng, adapters)
        rate = WORKLOADS[name].output_tokens / time_once(llm, WORKLOADS[name], rng, adapters)
        print(json.dumps({"workload": name, "adapters": len(adapters), "tok/s": round(rate, 1)}), flush=True)


def time_changes(llm: LLM) -> None:
    """The second round is as a training loop sees it: the first also pins the host's memory."""
    for _ in range(2):
        awake = used_bytes()
        figures = {"sleep_s": _seconds(llm.sleep), "freed": round(1 - used_bytes() / awake, 3)}
        figures["wake_s"] = _seconds(llm.wake_up)
        print(json.dumps(figures), flush=True)
    llm.sleep()
    llm.wake_up(["weights"])
    tensors = {one.name: _random(*one.shape) for one in _pieces(llm)}
    print(json.dumps({"update_s": _seconds(lambda: llm.update_weights(tensors))}), flush=True)


def load_adapters(llm: LLM) -> list[str]:
    """Loads random adapters on every projection of every layer, and returns their names."""
    names, pieces = list(map(str, range(_ADAPTERS))), _pieces(llm)
    for name in names:
        tensors = {}
        for piece in (one for one in pieces if one.name.endswith("proj.weight")):
            (n, k), module = piece.shape, f"base_model.model.{piece.module}"
            tensors[f"{module}.lora_A.weight"] = _random(_RANK, k)
            tensors[f"{module}.lora_B.weight"] = _random(n, _RANK)
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file(tensors, Path(folder, "adapter_model.safetensors"))
            Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _RANK}))
            llm.load_lora(name, folder)
    return names


def _pieces(llm: LLM) -> list[Piece]:
    assert llm._engine and isinstance(llm._engine.executor, Worker)
    return pieces_of(llm._engine.executor.runner.model)


def _random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)


def _seconds(work: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 3)


if __name__ == "__main__":
    main()
