"""Compiles the kernels of a model's forward pass for a GPU that need not be here.

    python -m tests.kernels.compile_model SHAPE_OR_FOLDER CAPABILITY ['{"kv_cache_dtype": "fp8"}']

The model runs the warm-up's steps on tensors without memory. Each kernel gets a line of JSON, whose hash of
the machine code shows whether a change to the source has changed the kernel.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import torch

from tests.kernels.compile_for_card import compile_only, summary


def run_steps(model, flags):
    # Only now, since `compile_only` must have described the card before these import it.
    from benchmarks.shapes import SHAPES, hf_config
    from minisgl.checkpoint.checkpoint import open_checkpoint
    from minisgl.config import Config
    from minisgl.distributed.group import Group
    from minisgl.worker import model_runner, model_setup
    from minisgl.worker import worker as worker_module
    from minisgl.worker.warm_up import warm_up_plans
    from minisgl.worker.worker import Worker
    from minisgl_kernels.selection import choose_kernels

    choose_runtime = model_setup.choose_runtime
    model_setup.choose_runtime = lambda config, *rest: dataclasses.replace(
        choose_runtime(config, *rest), kernels=choose_kernels(True, True, config.deterministic)
    )
    model_runner.fill_at_random = worker_module.warm_up = lambda *_: False
    with tempfile.TemporaryDirectory() as folder:
        stored = (
            json.dumps(hf_config(SHAPES[model]))
            if model in SHAPES
            else Path(model, "config.json").read_text()
        )
        Path(folder, "config.json").write_text(stored)
        Path(folder, "tokenizer.json").write_text("{}")
        sizes = {"gpu_memory_gib": 2000, "num_pages": 65536, "max_seq_len_override": 16384}
        config = Config(
            folder, **{"dtype": "bfloat16", "dummy_weight": True, "dry_run": True} | sizes | flags
        )
        worker = Worker(config, open_checkpoint(config), Group())
    with torch.inference_mode():
        for plan in warm_up_plans(worker.capacity):
            worker.runner.forward(*worker.runner.load(plan))


def main(model, capability, flags="{}"):
    compiled = compile_only(int(capability))
    run_steps(model, json.loads(flags))
    for kernel in compiled.values():
        print(json.dumps(summary(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
