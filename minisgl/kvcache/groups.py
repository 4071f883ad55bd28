"""Cache groups: sets of layers that keep the same tokens, and so can share a page table.

All groups' pages are the same size, and come from one pool. `grouping.py` splits the layers so that they are.
"""

import bisect
from typing import NamedTuple

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity

_TOKENS_IN_FLIGHT = 4  # how far the confirmed tokens, by which window pages are freed, can lag behind


class CacheGroup(NamedTuple):
    window: int | None  # None for full attention
    layers: list[int]
    table: int  # which of the page tables it reads
    stride: int = 1  # multiplies the page ids in that table, where its layers are smaller than others


def first_page_seen(window: int | None, position: int, page_size: int) -> int:
    """The index of the first page that the token at `position` attends to."""
    return max(0, position - window + 1) // page_size if window else 0


def peak_pages(window: int | None, num_tokens: int, capacity: Capacity) -> int:
    """The most pages of one group that a sequence holds at once on its way to `num_tokens`."""
    pages = cdiv(num_tokens, capacity.page_size)
    if window is None:
        return pages
    span = window + max(capacity.max_mixed_step_tokens, capacity.min_chunk_tokens) + _TOKENS_IN_FLIGHT
    return min(pages, cdiv(span, capacity.page_size) + 1)


def pages_for(num_tokens: int, capacity: Capacity) -> int:
    """The most pages that a sequence of `num_tokens` holds at once, over all groups."""
    return sum(peak_pages(window, num_tokens, capacity) for window in capacity.windows)


def longest_sequence(capacity: Capacity, wanted: int) -> int:
    """The most tokens, up to `wanted`, that one sequence can have with the pool to itself."""
    lengths = range(1, wanted + 1)
    return bisect.bisect_right(lengths, capacity.pool_size, key=lambda length: pages_for(length, capacity))
