"""Splits a model's layers into cache groups whose pages are the same size, so that one pool serves them all.

The pool is a number of equal buffers, and a page is the same range of each. A buffer is as wide as a whole
number of any kind's tensors: one layer's keys, say, or the keys and the values of a layer half that size.
"""

import math
from typing import NamedTuple

from minisgl.core.cdiv import cdiv
from minisgl.kvcache.groups import CacheGroup

_FEW_TABLES = 12  # each costs launches and host time in every step, but up to here none is worth any padding
_LITTLE_PADDING = 0.2  # of any one kind's own size


class LayerKind(NamedTuple):
    """Layers that may be in one group: they have the same window, backend and cache layout."""

    window: int | None
    layers: list[int]
    width: int  # the elements that a token takes in each of a layer's cache tensors
    num_tensors: int = 2  # keys and values


def group_layers(kinds: list[LayerKind]) -> list[CacheGroup]:
    """Returns the groups, each with a page table of its own. A kind's last group may not fill its pages."""
    width = math.lcm(*(kind.width for kind in kinds))
    strides = [width // kind.width for kind in kinds]

    def group_sizes(num_buffers: int) -> list[int]:
        return [num_buffers * stride // kind.num_tensors for kind, stride in zip(kinds, strides, strict=True)]

    def cost(num_buffers: int) -> tuple[float, ...]:
        tables = [cdiv(len(kind.layers), n) for kind, n in zip(kinds, group_sizes(num_buffers), strict=True)]
        used = [len(kind.layers) * kind.num_tensors * kind.width for kind in kinds]
        padding = [count * num_buffers * width - own for count, own in zip(tables, used, strict=True)]
        return (
            max(_LITTLE_PADDING, *(extra / own for extra, own in zip(padding, used, strict=True))),
            max(_FEW_TABLES, sum(tables)),
            # A full layer's padding grows with the sequence, and a window layer's doesn't.
            sum(extra for extra, kind in zip(padding, kinds, strict=True) if not kind.window),
            sum(padding),
            sum(tables),
        )

    most = max(len(kind.layers) * kind.num_tensors for kind in kinds)
    best = min((count for count in range(1, most + 1) if all(group_sizes(count))), key=cost)
    groups: list[CacheGroup] = []
    for kind, size, stride in zip(kinds, group_sizes(best), strides, strict=True):
        for first in range(0, len(kind.layers), size):
            groups.append(CacheGroup(kind.window, kind.layers[first : first + size], len(groups), stride))
    return groups
