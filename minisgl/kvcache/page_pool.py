"""Hands out KV pages or state blocks, and evicts cached ones in LRU order when no others are left."""

from collections import OrderedDict
from collections.abc import Container
from typing import Protocol


class CacheIndex(Protocol):
    """Knows which pages are cached for reuse, as the radix tree does."""

    @property
    def owners(self) -> Container[int]: ...

    def evict(self, page: int, /) -> None: ...


class PagePool:
    """A page is free, in use by one sequence or more, or idle: unused, but still cached."""

    def __init__(self, num_pages: int, index: CacheIndex) -> None:
        self.index = index
        self.free = list(reversed(range(num_pages)))
        self.ref_counts = [0] * num_pages
        self.idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted is first

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self, count: int) -> list[int]:
        """Allocates pages: free ones first, so that cached ones last as long as they can."""
        pages = [self.free.pop() if self.free else self._evict() for _ in range(count)]
        for page in pages:
            self.ref_counts[page] = 1
        return pages

    def retain(self, pages: list[int]) -> None:
        for page in pages:
            if not self.ref_counts[page]:
                del self.idle[page]
            self.ref_counts[page] += 1

    def release(self, pages: list[int], evict_first: bool = False) -> None:
        """Drops a reference to each page, last first, so that a cached prefix is evicted from its end."""
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page not in self.index.owners:
                self.free.append(page)
                continue
            self.idle[page] = None
            if evict_first:
                self.idle.move_to_end(page, last=False)

    def evict_all(self) -> None:
        self.free += [self._evict() for _ in range(len(self.idle))]

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        self.index.evict(page)
        return page
