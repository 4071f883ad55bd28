"""Long chunks of a prompt, for which it pays to gather the keys from their pages and use a faster kernel."""

import itertools

import torch
from torch import Tensor

from minisgl.attention.backend import AttentionShape, Rows
from minisgl_kernels.attention.rows import PagedRows, kv_indices_of, read_kv
from minisgl_kernels.card import card_of

MIN_SCORES = 2**23  # new tokens x all tokens; with fewer, the extra launches cost what the kernel saves
_MIN_QUERIES_PER_KEY = 2048  # new tokens x GQA group size; with fewer, gathering costs what it saves
_MAX_GATHERED_BYTES = 2**29  # which the memory plan sets aside
_TOKENS_PER_PROGRAM = 128  # the kernel's query tile. A chunk must make more programs than there are SMs


def max_gathered_tokens(shape: AttentionShape) -> int:
    """The longest sequence whose keys may be gathered, or 0 if the kernel can't run here."""
    suits = shape.dtype.itemsize == 2 and shape.head_dim in (64, 128, 256)
    token_bytes = 2 * shape.kv_heads * shape.head_dim * shape.dtype.itemsize
    return _MAX_GATHERED_BYTES // token_bytes if suits and card_of(shape.device).has_large_tiles else 0


def is_long(count: int, length: int, shape: AttentionShape) -> bool:
    """Whether to gather for the last `count` of a sequence's `length` tokens."""
    return (
        count * length >= MIN_SCORES
        and count * shape.heads >= _MIN_QUERIES_PER_KEY * shape.kv_heads
        and count * shape.heads > _TOKENS_PER_PROGRAM * card_of(shape.device).multiprocessors
        and length <= max_gathered_tokens(shape)
    )


class LongPrompts:
    @classmethod
    def find(cls, rows: Rows, shape: AttentionShape) -> "LongPrompts | None":
        """Plans a prefill that gathers, or returns None if no row is long."""
        if rows.in_graph or rows.window or rows.lookahead is not None:
            return None
        spans = zip(rows.lengths, itertools.pairwise(rows.starts), strict=True)
        are_long = [is_long(end - start, length, shape) for length, (start, end) in spans]
        return cls(rows, are_long, shape) if any(are_long) else None

    def __init__(self, rows: Rows, are_long: list[bool], shape: AttentionShape) -> None:
        table, slots, lengths, starts = rows.paged
        self.scale, self.kernels = shape.scale, shape.kernels
        self.long_rows: list[tuple[slice, Tensor]] = []  # each one's tokens in the step, and its KV indices
        self.other_rows: list[PagedRows] = []  # the runs between them
        for is_long_run, run in itertools.groupby(range(len(are_long)), key=are_long.__getitem__):
            members = list(run)
            first, end = members[0], members[-1] + 1
            if not is_long_run:
                self.other_rows.append(
                    PagedRows(table, slots[first:end], lengths[first:end], starts[first : end + 1])
                )
                continue
            for row in members:
                positions = torch.arange(rows.lengths[row], device=table.device)
                kv_indices = kv_indices_of(table, slots[row : row + 1], positions, rows.page_size)
                self.long_rows.append((slice(rows.starts[row], rows.starts[row + 1]), kv_indices))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        for rows in self.other_rows:
            self.kernels.prefill_attention(queries, keys, values, out, rows, scale=self.scale, sinks=sinks)
        for tokens, kv_indices in self.long_rows:
            gathered = (read_kv(cache, kv_indices, queries.dtype) for cache in (keys, values))
            self.kernels.contiguous_attention(queries[tokens], *gathered, out[tokens], self.scale, sinks)
