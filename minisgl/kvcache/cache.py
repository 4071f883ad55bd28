"""The paged KV cache, as the scheduler sees it: `match`, `allocate`, `publish`, `trim` and `release`."""

from dataclasses import dataclass
from typing import NamedTuple

from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity, PageWrite, StepPlan
from minisgl.kvcache.groups import first_page_seen, peak_pages
from minisgl.kvcache.page_pool import PagePool
from minisgl.kvcache.radix_tree import RadixTree

_NO_PAGE = -1
REWRITTEN_TOKENS = 32  # chat templates often rewrite a prompt's last tokens in the next turn


@dataclass(eq=False, slots=True)
class Allocation:
    """One sequence's pages. Page i of each group holds its tokens from i * page_size on."""

    salt: str
    nodes: list[int]  # the radix node of each page that it has published or reused
    pages: list[list[int]]  # by group
    first_held: list[int]  # by group, an index into `pages`: earlier ones have left the window, and are freed
    # Three lengths at its admission. Later requests' hits are likely to end near the last two.
    num_hit_tokens: int  # reused from the cache
    num_known_tokens: int  # matched in the tree, even where the pages had been evicted
    prompt_length: int  # all its tokens, with any output from before a preemption
    num_sent: int = 0  # leading pages for which the device's page tables are up to date


class Hit(NamedTuple):
    """The longest prefix of a sequence that every group can serve. Valid until the cache next changes."""

    allocation: Allocation  # whose pages are not held yet
    num_tokens: int
    num_pages_needed: int  # to compute the rest: new pages, and the hit's own that are idle now
    is_ready: bool = True  # False for a hybrid with no free state block, or whose snapshot this step writes


class KVCache:
    """Keeps track of which pages hold which tokens. The tensors are the worker's.

    The device runs steps in order, and writes all of a step's KV for a layer before it reads any. So a page
    of known tokens can be shared once a step that fills it is planned, and a released one reused at once.
    """

    def __init__(self, capacity: Capacity, reuse_prefixes: bool = True) -> None:
        self.capacity, self.reuse_prefixes = capacity, reuse_prefixes
        self.page_size, self.windows = capacity.page_size, capacity.windows
        self.tree = RadixTree(capacity.page_size, len(capacity.windows))
        self.pool = PagePool(capacity.pool_size, self.tree)
        self._slack = REWRITTEN_TOKENS + capacity.page_size  # how far short of a prompt a hit may end
        self._duplicates: list[int] = []  # pages that `publish` has replaced in this step
        self._unsent: list[tuple[Allocation, int]] = []  # where they were in the page tables

    def match(self, salt: str, tokens: list[int], max_tokens: int) -> Hit:
        """Finds the cached prefix of `tokens`, of at most `max_tokens`. Changes nothing."""
        nodes = self.tree.match(salt, tokens, max_tokens // self.page_size)
        pages = [[cached.get(node, _NO_PAGE) for node in nodes] for cached in self.tree.pages]
        count = len(nodes)
        while (shorter := self._back_off(nodes, pages, count)) < count:
            count = shorter
        first_held = [
            first_page_seen(window, count * self.page_size, self.page_size) for window in self.windows
        ]
        allocation = Allocation(
            salt,
            nodes[:count],
            [row[:count] for row in pages],
            first_held,
            num_hit_tokens=count * self.page_size,
            num_known_tokens=len(nodes) * self.page_size,
            prompt_length=len(tokens),
        )
        num_idle = sum(len(self.pool.idle.keys() & held) for held in self._held(allocation))
        return Hit(
            allocation, count * self.page_size, num_idle + self.num_pages_lacking(allocation, len(tokens))
        )

    def claim(self, hit: Hit) -> Allocation:
        """Takes hold of a hit's pages, so that they can't be evicted."""
        for held in self._held(hit.allocation):
            self.pool.retain(held)
        if hit.allocation.nodes:
            self.tree.retain(hit.allocation.nodes[-1])
        return hit.allocation

    def num_pages_lacking(self, allocation: Allocation, num_tokens: int) -> int:
        """How many more pages a sequence will hold at its peak, on its way to `num_tokens`."""
        return sum(
            max(0, peak_pages(window, num_tokens, self.capacity) - (len(pages) - first))
            for window, pages, first in zip(
                self.windows, allocation.pages, allocation.first_held, strict=True
            )
        )

    def allocate(self, allocation: Allocation, num_tokens: int, spare_pages: int = 0) -> bool:
        """Adds pages for the first `num_tokens`, if the pool has them and `spare_pages` besides."""
        count = cdiv(num_tokens, self.page_size) - len(allocation.pages[0])
        if count > 0:
            if count * len(self.windows) + spare_pages > self.pool.num_available:
                return False
            for pages in allocation.pages:
                pages += self.pool.take(count)
        return True

    def advance(
        self, plan: StepPlan, allocation: Allocation, slot: int, tokens: list[int], row: range
    ) -> None:
        """Plans a row of these positions: sends its new pages to the device, and caches the full ones."""
        for group, pages in enumerate(allocation.pages):
            if (start := max(allocation.num_sent, allocation.first_held[group])) < len(pages):
                plan.page_writes.append(PageWrite(group, slot, start, pages[start:]))
        allocation.num_sent = len(allocation.pages[0])
        self.publish(allocation, tokens, row.stop)

    def publish(self, allocation: Allocation, tokens: list[int], num_computed: int) -> None:
        """Puts the pages that are full of computed and confirmed tokens in the tree, for others to reuse."""
        num_known = len(tokens) - self.capacity.key_shift
        nodes, num_full = allocation.nodes, min(num_computed, num_known) // self.page_size
        while (index := len(nodes)) < num_full and self.reuse_prefixes:
            nodes.append(node := self.tree.insert(nodes[-1] if nodes else allocation.salt, tokens, index))
            for group, pages in enumerate(allocation.pages):
                if index < allocation.first_held[group]:
                    continue
                if (cached := self.tree.attach(group, node, pages[index])) != pages[index]:
                    # Another sequence has computed the same. Share its page from the next step on.
                    self.pool.retain([cached])
                    self._duplicates.append(pages[index])
                    self._unsent.append((allocation, index))
                    pages[index] = cached

    def end_step(self) -> None:
        """Frees the pages that `publish` replaced, which the step just planned may still use."""
        self.pool.release(self._duplicates)
        for allocation, index in self._unsent:  # not sooner: this step's rows still write to the old page
            allocation.num_sent = min(allocation.num_sent, index)
        self._duplicates.clear()
        self._unsent.clear()

    def trim(self, allocation: Allocation, position: int) -> None:
        """Gives back the pages of window groups that no token from `position` on attends to."""
        for group, window in enumerate(self.windows):
            if window is None:
                continue
            first, end = allocation.first_held[group], first_page_seen(window, position, self.page_size)
            for index in range(first, end):
                # Only the window before these two points is likely to be hit. The rest are evicted first.
                is_useful = any(
                    -self.page_size < point - (index + 1) * self.page_size < window + self._slack
                    for point in (allocation.num_known_tokens, allocation.prompt_length)
                )
                self.pool.release([allocation.pages[group][index]], evict_first=not is_useful)
            allocation.first_held[group] = max(first, end)

    def release(self, allocation: Allocation, tokens: list[int], num_computed: int) -> None:
        """Publishes a sequence's pages, and gives them all back. They stay cached until they are evicted."""
        num_in_use = len(self._duplicates)
        self.publish(allocation, tokens, num_computed)
        self.pool.release(self._duplicates[num_in_use:])
        del self._duplicates[num_in_use:]
        for held in self._held(allocation):
            self.pool.release(held)
        if allocation.nodes:
            self.tree.release(allocation.nodes[-1])

    def flush(self) -> None:
        """Evicts all that no running sequence holds."""
        self.pool.evict_all()

    def _held(self, allocation: Allocation) -> list[list[int]]:
        return [pages[first:] for pages, first in zip(allocation.pages, allocation.first_held, strict=True)]

    def _back_off(self, nodes: list[int], pages: list[list[int]], count: int) -> int:
        """Shortens a hit of `count` pages for each group in turn, until it needs no page that was evicted."""
        size = self.page_size
        for window, row in zip(self.windows, pages, strict=True):
            while _NO_PAGE in row[(first := first_page_seen(window, count * size, size)) : count]:
                count = row.index(_NO_PAGE, first)
        return count
