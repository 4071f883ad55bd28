"""The prefix cache's index: from a sequence's first tokens to the pages that hold their KV."""

import itertools

# A node's parent, or the cache salt at the root; and the node's own tokens.
Edge = tuple[int | str, tuple[int, ...]]


class RadixTree:
    """Each node stands for one full page of tokens after its parent's, so no node is ever split.

    A node has a stable id, and at most one page in each cache group. It lasts for as long as something
    refers to it: a child, a page, or a sequence whose last full page it is.
    """

    def __init__(self, page_size: int, num_groups: int) -> None:
        self.page_size = page_size
        self.children: dict[Edge, int] = {}
        self.edges: dict[int, Edge] = {}
        self.ref_counts: dict[int, int] = {}
        self.pages: list[dict[int, int]] = [{} for _ in range(num_groups)]  # by group, then by node
        self.owners: dict[int, tuple[int, int]] = {}  # each cached page's group and node
        self._ids = itertools.count()
        self._last_match: tuple[str, list[int], list[int]] = "", [], []  # its salt, tokens and nodes

    def match(self, salt: str, tokens: list[int], max_pages: int) -> list[int]:
        """The nodes of the longest known prefix of `tokens`. Their pages may have been evicted."""
        # Requests behind one system prompt come in runs, and comparing tokens is quicker than hashing them.
        last_salt, known, nodes = self._last_match
        is_alive = 0 < len(nodes) <= max_pages and nodes[-1] in self.edges
        nodes = list(nodes) if is_alive and salt == last_salt and tokens[: len(known)] == known else []
        parent = nodes[-1] if nodes else salt
        rest = itertools.islice(tokens, len(nodes) * self.page_size, None)
        pages = zip(*[rest] * self.page_size, strict=False)  # lazily, a tuple of tokens for each
        for page in itertools.islice(pages, max_pages - len(nodes)):
            if (node := self.children.get((parent, page))) is None:
                break
            nodes.append(parent := node)
        self._last_match = salt, tokens[: len(nodes) * self.page_size], list(nodes)
        return nodes

    def insert(self, parent: int | str, tokens: list[int], index: int) -> int:
        """Finds or makes the node for page `index` of `tokens`. The caller's reference moves down to it."""
        edge = parent, tuple(tokens[index * self.page_size : (index + 1) * self.page_size])
        if (node := self.children.get(edge)) is None:
            self.children[edge] = node = next(self._ids)
            self.edges[node], self.ref_counts[node] = edge, 1  # the parent's count stays: it gains a child
        else:
            self.retain(node)
            self.release(parent)
        return node

    def attach(self, group: int, node: int, page: int) -> int:
        """Caches `page` at the node, unless another is there already. Returns the one that is."""
        if (cached := self.pages[group].setdefault(node, page)) == page:
            self.owners[page] = group, node
            self.retain(node)
        return cached

    def evict(self, page: int) -> None:
        group, node = self.owners.pop(page)
        del self.pages[group][node]
        self.release(node)

    def num_branches(self, node: int) -> int:
        """Its references other than pages: its children, and the sequences that end at it."""
        return self.ref_counts[node] - sum(node in cached for cached in self.pages)

    def retain(self, node: int) -> None:
        self.ref_counts[node] += 1

    def release(self, node: int | str) -> None:
        """Drops a reference. A node with none left goes, and drops its own on its parent."""
        while isinstance(node, int):
            self.ref_counts[node] -= 1
            if self.ref_counts[node]:
                return
            del self.ref_counts[node], self.children[edge := self.edges.pop(node)]
            node = edge[0]
