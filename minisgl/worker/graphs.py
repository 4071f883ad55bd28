"""CUDA graphs for decode and small mixed steps, whose time would otherwise go to launching kernels."""

import bisect
from collections.abc import Callable

import torch

from minisgl.console import progress
from minisgl.core.plan import Capacity, StepPlan
from minisgl.worker.forward_pass import ForwardPass, Step
from minisgl.worker.layout import StepSize, lay_out, pack, unpack
from minisgl.worker.sampler import Sampler
from minisgl.worker.transfer import stage, upload

Replay = Callable[[], None]

_PREFILL_ROWS = 32  # a step with more prompts than this runs eagerly
# Up to this size there are prefill-only graphs too: empty decode kernels would slow a short prompt.
_PREFILL_ONLY_TOKENS = 256


def graph_sizes(capacity: Capacity, max_decodes: int, mixed: bool) -> list[StepSize]:
    """Choose the step sizes to capture: close enough that padding wastes little, few enough to take seconds.

    With `mixed`, there are graphs for steps with prefill tokens too, and otherwise only for pure decode.
    """
    if not max_decodes:
        return []
    rows = _up_to(max_decodes, 1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, max_decodes, 32))
    sizes = [StepSize(count, count, 0, count, False) for count in rows]
    if mixed:
        steps = (*range(16, 64, 16), *range(64, 256, 32), *range(256, 1024, 64), *range(1024, 4096, 128))
        for tokens in _up_to(capacity.max_mixed_step_tokens, *steps):
            decodes, prefills = min(tokens, max_decodes), min(tokens, capacity.num_slots, _PREFILL_ROWS)
            sampled = min(tokens, decodes + prefills, capacity.num_slots + capacity.max_draft_tokens)
            sizes.append(StepSize(tokens, decodes, prefills, sampled, decodes > 1))
            if tokens <= _PREFILL_ONLY_TOKENS:
                sizes.append(StepSize(tokens, 0, prefills, prefills, False))
    return sorted(sizes)


class StepGraph:
    """The graphs of one step size: the forward pass, and sampling.

    They are separate because penalties, biases and grammar masks change the logits in between.
    """

    def __init__(
        self, forward_pass: ForwardPass, sampler: Sampler, size: StepSize, capture: Callable[[Replay], Replay]
    ) -> None:
        self.forward_pass, self.size = forward_pass, size
        host = lay_out(StepPlan(), size, forward_pass.tables.spare_slot)
        self.packed = upload(pack(host), forward_pass.logits.device)  # the graphs hold its address
        self.columns = unpack(self.packed, host)
        step = self.load(StepPlan())
        self.forward = capture(lambda: forward_pass.forward(step))
        self.draw: Replay | None = capture(
            lambda: sampler.draw(forward_pass.logits, self.columns, may_filter=True)
        )

    def load(self, plan: StepPlan) -> Step:
        """Copy a plan into the graphs' input buffer, padded to their size. Call it before each replay."""
        step = Step(
            self.size,
            lay_out(plan, self.size, self.forward_pass.tables.spare_slot),
            self.columns,
            in_graph=True,
        )
        self.packed.copy_(stage(pack(step.host), self.packed.device), non_blocking=True)
        self.forward_pass.prepare_graph(step)
        return step


class StepGraphs:
    """All captured graphs, in order of size."""

    def __init__(self, forward_pass: ForwardPass, sampler: Sampler, sizes: list[StepSize]) -> None:
        self.graphs: list[StepGraph] = []
        if sizes:
            self.capture = _Capturer()
            # Largest first: the others then fit in the memory that it took.
            for size in progress(sizes[::-1], "Capturing CUDA graphs"):
                self.graphs.insert(0, StepGraph(forward_pass, sampler, size, self.capture))
        self.tokens = [size.tokens for size in sizes]
        self.can_share = any(size.shares_prefixes for size in sizes)

    def find(self, size: StepSize) -> StepGraph | None:
        """Return the smallest graph that the step fits in, or None if it must run eagerly."""
        size = size if self.can_share else size._replace(shares_prefixes=False)
        large_enough = self.graphs[bisect.bisect_left(self.tokens, size.tokens) :]
        return next((graph for graph in large_enough if graph.size.holds(size)), None)

    def forget_weights(self) -> None:
        """Drop whatever refers to weights that an update may move. On a GPU they stay in place."""


class _Capturer:
    """Captures functions as CUDA graphs, in one memory pool."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, launch: Replay) -> Replay:
        launch()  # run once first: kernels can't be compiled during a capture
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool)
            launch()
            graph.capture_end()
        return graph.replay


def _up_to(limit: int, *sizes: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]
