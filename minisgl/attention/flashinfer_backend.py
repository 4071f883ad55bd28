"""FlashInfer's paged prefill and decode. It schedules a step's work on the host, before the step."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl.attention.requirements import require_flashinfer, require_shape
from minisgl_kernels.card import card_of

_LEAST_WORKSPACE_BYTES = 256 * 2**20
_SCHEDULE_BYTES = 8 * 2**20


class FlashInferBackend(AttentionBackend):
    name = "fi"

    def __init__(self, shape: AttentionShape, flag_value: str = "fi") -> None:
        require_shape(flag_value, shape, (64, 128, 256), "64, 128 or 256")
        self.library = require_flashinfer(flag_value)
        self.shape = shape
        # Taken before the memory plan measures what is free, so the plan need not list it.
        self.workspace = torch.zeros(_workspace_bytes(shape), dtype=torch.uint8, device=shape.device)
        self.decoder = partial(
            self.library.BatchDecodeWithPagedKVCacheWrapper, self.workspace, "NHD", use_tensor_cores=True
        )
        self.prefiller = partial(self.library.BatchPrefillWithPagedKVCacheWrapper, self.workspace, "NHD")
        # A wrapper holds one plan, so each cache group has its own.
        self.prefills: dict[int, _Planner] = defaultdict(lambda: _Planner(shape, self.prefiller()))
        self.decodes: dict[int, _Planner] = defaultdict(lambda: _Planner(shape, self.decoder()))
        self.graphs: dict[tuple[int, int], _Planner] = {}  # by group and size
        # Only one graph runs in a step, so all of a group's share their buffers of pages and of schedules.
        self.graph_buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def plan_prefill(self, rows: Rows) -> Attend:
        planner = self.prefills[rows.group]
        planner.plan(rows, _pinned(np.array(rows.starts) - rows.starts[0]), causal=True)
        return partial(planner.attend, rows.tokens)

    def plan_decode(self, rows: Rows) -> Attend:
        if rows.in_graph:
            return partial(self.graphs[rows.group, len(rows.lengths)].attend, rows.tokens)
        self.decodes[rows.group].plan(rows)
        return partial(self.decodes[rows.group].attend, rows.tokens)

    def prepare_graph(self, rows: Rows) -> None:
        if (key := (rows.group, len(rows.lengths))) not in self.graphs:
            self.graphs[key] = _Planner(self.shape, self._graph_decoder(rows))
        self.graphs[key].plan(rows)

    def _graph_decoder(self, rows: Rows) -> Any:
        size, table = len(rows.lengths), rows.paged.page_table
        if rows.group not in self.graph_buffers:  # the largest graph is captured first
            pages = table.new_empty(size * table.shape[1])
            self.graph_buffers[rows.group] = pages, self.workspace.new_empty(_SCHEDULE_BYTES)
        pages, schedule = self.graph_buffers[rows.group]
        wrapper = self.decoder(
            use_cuda_graph=True,
            paged_kv_indptr_buffer=table.new_empty(size + 1),
            paged_kv_indices_buffer=pages,
            paged_kv_last_page_len_buffer=table.new_empty(size),
        )
        wrapper.reset_workspace_buffer(self.workspace, schedule)
        return wrapper


class _Planner:
    """One of FlashInfer's wrappers, which is planned for a step and then run by each layer."""

    def __init__(self, shape: AttentionShape, wrapper: Any) -> None:
        self.shape, self.wrapper = shape, wrapper
        self.uploaded = torch.cuda.Event()

    def plan(self, rows: Rows, *query_starts: Tensor, **options: bool) -> None:
        shape, lengths = self.shape, np.array(rows.lengths)
        num_pages = (lengths + rows.page_size - 1) // rows.page_size
        page_starts = _pinned(np.concatenate([[0], num_pages.cumsum()]))
        in_last_page = _pinned(lengths - (num_pages - 1) * rows.page_size)
        pages = _pages_end_to_end(rows, page_starts)
        # A wrapper uploads its plan from one pinned buffer, which the step before may not have read yet.
        # That upload precedes the step's kernels, so this wait leaves the GPU a whole step of work.
        self.uploaded.synchronize()
        self.wrapper.plan(
            *(*query_starts, page_starts, pages, in_last_page),
            *(shape.heads, shape.kv_heads, shape.head_dim, rows.page_size),
            window_left=rows.window - 1 if rows.window else -1,
            sm_scale=shape.scale,
            q_data_type=shape.dtype,
            kv_data_type=shape.dtype,
            non_blocking=True,
            **options,
        )
        self.uploaded.record()

    def attend(
        self,
        tokens: slice,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        self.wrapper.run(queries[tokens], (keys, values), out=out[tokens])


def _workspace_bytes(shape: AttentionShape) -> int:
    """The most that FlashInfer 0.6.18 asks for split-KV results (PrefillPlan in its scheduler.cuh).

    It takes a float32 output and a log-sum-exp for each query head and each row of each query tile.
    """
    group = shape.heads // shape.kv_heads
    largest_tile = 128 if shape.head_dim < 256 else 64
    # Outside a graph it splits only up to two blocks for each SM, and each KV head has its own blocks.
    eager_rows = 2 * card_of(shape.device).multiprocessors // shape.kv_heads * largest_tile
    # A decode graph always splits, and is padded to the most tiles that its rows could make.
    tile = 16 if group <= 16 else 64 if group <= 64 else largest_tile
    graph_rows = (math.ceil(shape.max_rows * group / tile) + shape.max_rows - 1) * tile
    return max(_LEAST_WORKSPACE_BYTES, 4 * shape.heads * max(eager_rows, graph_rows) * (shape.head_dim + 1))


def _pages_end_to_end(rows: Rows, page_starts: Tensor) -> Tensor:
    table, total = rows.paged.page_table, int(page_starts[-1])
    starts = page_starts.to(table.device, non_blocking=True)
    owners = torch.repeat_interleave(starts.diff(), output_size=total)
    return table[rows.paged.slots[owners], torch.arange(total, device=table.device) - starts[owners]]


def _pinned(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
