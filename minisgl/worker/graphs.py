"""CUDA graphs for steps of decodes only, which are too short to launch kernel by kernel."""

import bisect
from typing import Any

import torch
from torch import Tensor

from minisgl.console import progress
from minisgl.core.plan import StepPlan
from minisgl.worker.device import stage, upload
from minisgl.worker.runner import Runner
from minisgl.worker.slots import StepLayout
from minisgl_kernels.rows import PagedRows


def bucket_sizes(max_rows: int) -> list[int]:
    """Close enough that padding wastes little, and few enough to capture in a second or two."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, max_rows, 32)]
    return [size for size in sizes if size < max_rows] + [max_rows] if max_rows else []


class DecodeGraph:
    """The forward pass for one number of rows. It reads them from a buffer that never moves."""

    def __init__(self, runner: Runner, size: int, pool: Any, stream: torch.cuda.Stream) -> None:
        self.runner = runner
        self.size = size
        layout = StepLayout.padded(StepPlan(), size, runner.tables.spare_slot)
        self.packed = upload(layout.pack(), stream.device)
        tokens, self.rows = layout.unpack(self.packed, runner.tables.page_table)
        self._prepare(layout)
        # This compiles what the size needs, which a capture can't.
        runner.forward(tokens, self.rows, runner.plan_attention(layout, self.rows))
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, stream):
            self.hidden = runner.forward(tokens, self.rows, runner.plan_attention(layout, self.rows))

    def replay(self, plan: StepPlan) -> tuple[Tensor, PagedRows]:
        layout = StepLayout.padded(plan, self.size, self.runner.tables.spare_slot)
        self.packed.copy_(stage(layout.pack(), self.packed.device), non_blocking=True)
        self._prepare(layout)
        self.graph.replay()
        return self.hidden, self.rows

    def _prepare(self, layout: StepLayout) -> None:
        self.runner.decode.prepare_graph(layout.part(self.rows, 0, self.size, self.runner.tables.page_size))


class DecodeGraphs:
    def __init__(self, runner: Runner, max_rows: int) -> None:
        self.sizes = bucket_sizes(max_rows)
        self.graphs: dict[int, DecodeGraph] = {}
        if self.sizes:
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            # Largest first: the others then fit in the memory that it took.
            for size in progress(self.sizes[::-1], "Capturing CUDA graphs"):
                self.graphs[size] = DecodeGraph(runner, size, pool, stream)

    def find(self, plan: StepPlan) -> DecodeGraph | None:
        index = bisect.bisect_left(self.sizes, len(plan.slots))
        if plan.prompt_tokens or index == len(self.sizes):
            return None
        return self.graphs[self.sizes[index]]
