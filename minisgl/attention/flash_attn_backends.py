"""FlashAttention, from the best source that is installed: version 3, version 2, or PyTorch's own copy."""

import importlib
import importlib.util
import logging
import re
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl.attention.requirements import card_generation, refuse, require_shape
from minisgl.attention.triton_backend import TritonBackend
from minisgl.core.cdiv import cdiv
from minisgl.core.errors import one_line
from minisgl_kernels.attention.rows import kv_indices_of

logger = logging.getLogger(__name__)

_REPOSITORY = "git+https://github.com/Dao-AILab/flash-attention.git"
_GATHERED_TOKENS = 32768  # bounds the copy that one call makes, unless a single row is longer


def flash_attn_backend(shape: AttentionShape) -> AttentionBackend:
    require_shape("fa", shape, range(8, 257, 8), "a multiple of 8 up to 256")
    if card_generation(shape) == 9 and (library := _installed("flash_attn_interface")):
        return FlashAttention3(shape, library)
    if library := _installed("flash_attn"):
        if tuple(map(int, re.findall(r"\d+", library.__version__)[:3])) < (2, 8, 4):
            return FlashAttention2(shape, library)
        logger.warning(
            "This flash-attn's decode waits for the GPU, which a graph can't, so Triton does decode"
        )
        return FlashAttention2Prefill(shape, library)
    logger.warning(
        "flash-attn is not installed (%s), so PyTorch's FlashAttention does prefill and Triton does decode",
        _install_command(),
    )
    return BundledFlashAttention(shape)


class FlashAttention3(AttentionBackend):
    """One call serves both phases, on pages of any size."""

    name = "fa (FlashAttention-3)"

    def __init__(self, shape: AttentionShape, library: ModuleType) -> None:
        self.shape, self.library = shape, library

    def plan_decode(self, rows: Rows) -> Attend:
        return self._plan(rows, num_splits=0)  # as many as the library sees fit

    def plan_prefill(self, rows: Rows) -> Attend:
        return self._plan(rows, num_splits=1)  # splits of many short prompts would take gigabytes

    def _plan(self, rows: Rows, num_splits: int) -> Attend:
        table, slots, lengths, starts = rows.paged
        pages, starts, longest = table[slots], starts - rows.starts[0], rows.max_query_len

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            out[rows.tokens] = self.library.flash_attn_with_kvcache(
                *(queries[rows.tokens], keys, values),
                cache_seqlens=lengths,
                page_table=pages,
                cu_seqlens_q=starts,
                max_seqlen_q=longest,
                num_splits=num_splits,
                softmax_scale=self.shape.scale,
                causal=True,
                window_size=_window_size(rows.window),
            )

        return attend


class BundledFlashAttention(TritonBackend):
    """PyTorch's copy can't read pages, so a prefill gathers its rows' KV first."""

    name = "fa (PyTorch's prefill, Triton's decode)"
    plans_on_device = False

    def scratch_tokens(self, context: int) -> int:
        return max(context, _GATHERED_TOKENS)

    def plan_prefill(self, rows: Rows) -> Attend:
        runs = [_GatheredRun(rows, first, last) for first, last in _runs(rows.lengths)]

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            for run in runs:
                k, v = (cache.flatten(0, 1).index_select(0, run.kv_indices) for cache in (keys, values))
                out[run.tokens] = self._attend_unpaged(queries[run.tokens], k, v, run, rows.window)

        return attend

    def _attend_unpaged(
        self, q: Tensor, k: Tensor, v: Tensor, run: "_GatheredRun", window: int | None
    ) -> Tensor:
        left, right = _window_size(window)
        return torch.ops.aten._flash_attention_forward(
            *(q, k, v, *run.extents),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=self.shape.scale,
            window_size_left=left,
            window_size_right=right,
        )[0]


class FlashAttention2Prefill(BundledFlashAttention):
    name = "fa (FlashAttention-2's prefill, Triton's decode)"

    def __init__(self, shape: AttentionShape, library: ModuleType) -> None:
        super().__init__(shape)
        self.library = library

    def _attend_unpaged(
        self, q: Tensor, k: Tensor, v: Tensor, run: "_GatheredRun", window: int | None
    ) -> Tensor:
        return self.library.flash_attn_varlen_func(
            q,
            k,
            v,
            *run.extents,
            softmax_scale=self.shape.scale,
            causal=True,
            window_size=_window_size(window),
        )


class FlashAttention2(FlashAttention2Prefill):
    name = "fa (FlashAttention-2)"

    def page_size_for(self, wanted: int, decoding: bool) -> int:
        return cdiv(wanted, 256) * 256 if decoding else wanted

    def plan_decode(self, rows: Rows) -> Attend:
        pages = rows.paged.page_table[rows.paged.slots]

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            out[rows.tokens, None] = self.library.flash_attn_with_kvcache(
                *(queries[rows.tokens, None], keys, values),
                cache_seqlens=rows.paged.lengths,
                block_table=pages,
                softmax_scale=self.shape.scale,
                causal=True,
                window_size=_window_size(rows.window),
            )

        return attend


class _GatheredRun:
    """Neighbouring rows, whose KV is laid end to end for one call."""

    def __init__(self, rows: Rows, first: int, last: int) -> None:
        table, slots, lengths, starts = rows.paged
        slots, lengths, total = slots[first:last], lengths[first:last], sum(rows.lengths[first:last])
        key_starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        owners = torch.repeat_interleave(lengths, output_size=total)
        positions = torch.arange(total, device=table.device) - key_starts[owners]
        self.kv_indices = kv_indices_of(table, slots[owners], positions, rows.page_size)
        self.tokens = slice(rows.starts[first], rows.starts[last])
        query_starts = starts[first : last + 1] - rows.starts[first]
        self.extents = (query_starts, key_starts, rows.max_query_len, max(rows.lengths[first:last]))


def _runs(lengths: list[int]) -> Iterator[tuple[int, int]]:
    first = total = 0
    for row, length in enumerate(lengths):
        if total and total + length > _GATHERED_TOKENS:
            yield first, row
            first, total = row, 0
        total += length
    yield first, len(lengths)


def _window_size(window: int | None) -> tuple[int, int]:
    """How far a token sees to its left and right, where -1 is no limit."""
    return (window - 1, 0) if window else (-1, -1)


def _install_command() -> str:
    # Releases up to 2.8.3.post2 compile as C++17, which torch 2.14 refuses. The repository has a fix.
    source = _REPOSITORY if torch.__version__ >= "2.14.0.dev0" else "flash-attn"  # it compares as a version
    return (
        f"`pip install ninja packaging psutil setuptools wheel && pip install {source} --no-build-isolation`"
    )


def _installed(module: str) -> ModuleType | None:
    if not importlib.util.find_spec(module):
        return None
    try:
        library = importlib.import_module(module)
    except (ImportError, OSError) as error:  # as when it was built for another torch
        refuse("fa", f"can't import {module} ({one_line(error)}): reinstall it with {_install_command()}")
    # FlashAttention-4 installs a folder of the same name, without these functions.
    return library if hasattr(library, "flash_attn_with_kvcache") else None
