"""Where each layer's KV lies on the device: its cache group, and its place in the pool's buffers."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from minisgl.core import StartupError
from minisgl.core.plan import Capacity
from minisgl.kvcache.grouping import LayerKind, group_layers
from minisgl.kvcache.groups import CacheGroup
from minisgl.layers.mixers.mixer import CacheBuffer, Mixer


class KVLayout:
    """Planned from a model without weights, and then allocated for the real one.

    Groups with page tables of their own never hold the same page, so they share buffers. A group whose
    tensors are 1/n of a buffer's width puts n in each, page by page. Each is viewed from its own offset, and
    the group's page ids are multiplied by n, its stride, so kernels see an ordinary contiguous cache:

        pool's pages         |     0     |     1     |     2     |
        stride 1             |    K 0    |    K 1    |    K 2    |
        stride 2, offset 0   | K 0 |     | K 2 |     | K 4 |     |
        stride 2, offset 1   |     | V 0 |     | V 2 |     | V 4 |
    """

    def __init__(self, mixers: list[Mixer[Any]], shapes: Sequence[Hashable], one_table: bool) -> None:
        """`shapes` has each layer's `backend_shape`. With `one_table`, all groups share a page table and keep
        every token, since a draft model uses the same page ids and may need any of them.
        """
        kinds: dict[tuple[int | None, Hashable], list[int]] = defaultdict(list)
        for layer, mixer in enumerate(mixers):
            if mixer.cache_layout:
                kinds[mixer.window, shapes[layer]].append(layer)
        if one_table or len(kinds) == 1:
            self.groups = [CacheGroup(window, layers, 0) for (window, _), layers in kinds.items()]
        else:
            self.groups = group_layers(_with_sizes(list(kinds.values()), mixers))
        tables = {group.table: group for group in self.groups}.values()
        self.windows = (None,) if one_table else tuple(group.window for group in tables)
        self.strides = tuple(group.stride for group in tables)

        self.buffers: dict[int, CacheBuffer] = {}  # what a token takes in each
        self.places: dict[tuple[int, str], tuple[int, int]] = {}  # by layer and name: a buffer and an offset
        counts = [0] * len(tables)
        for group in self.groups:
            for layer in group.layers:
                for name, (shape, dtype) in mixers[layer].cache_layout.items():
                    index, _ = self.places[layer, name] = divmod(counts[group.table], group.stride)
                    self.buffers[index] = CacheBuffer((group.stride * math.prod(shape),), dtype)
                    counts[group.table] += 1
        # What one token takes in all layers, with the padding and without.
        self.token_bytes = len(tables) * sum(buffer.num_bytes for buffer in self.buffers.values())
        self.used_bytes = sum(buffer.num_bytes for mixer in mixers for buffer in mixer.cache_layout.values())
        self._add_sharing_layers(mixers, shapes)

    def allocate(self, mixers: list[Mixer[Any]], capacity: Capacity, device: torch.device) -> None:
        """Gives each mixer the tensors that it declares. One extra page takes the rows that pad a graph."""
        # On a CPU, an untouched page costs no memory. On a GPU, library kernels may read past a row's end,
        # where a stray NaN would survive its weight of zero.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        buffers = {
            index: allocate(capacity.pool_size + 1, capacity.page_size, *shape, dtype=dtype, device=device)
            for index, (shape, dtype) in self.buffers.items()
        }
        for group in self.groups:
            for layer in group.layers:
                mixer = mixers[layer]
                mixer.cache = {} if mixer.kv_from is None else mixers[mixer.kv_from].cache
                for name, (shape, _) in mixer.cache_layout.items():
                    index, offset = self.places[layer, name]
                    pages = buffers[index].view(-1, capacity.page_size, *shape)
                    mixer.cache[name] = pages[offset : offset + capacity.pool_size * group.stride + 1]

    def _add_sharing_layers(self, mixers: list[Mixer[Any]], shapes: Sequence[Hashable]) -> None:
        """Puts each layer that reads an earlier one's KV in that one's group, where it takes no memory."""
        for layer, mixer in enumerate(mixers):
            if (source := mixer.kv_from) is None:
                continue
            group = next((group for group in self.groups if source < layer and source in group.layers), None)
            if not group or (mixer.window, shapes[layer]) != (group.window, shapes[source]):
                raise StartupError(
                    f"layer {layer} can't share the KV of layer {source}, "
                    "which must be an earlier attention layer with the same window and heads"
                )
            group.layers.append(layer)


def _with_sizes(kinds: list[list[int]], mixers: list[Mixer[Any]]) -> list[LayerKind]:
    """Describes the layers of each kind for `group_layers`, and refuses those that can't share buffers."""
    tensors = [{one for layer in layers for one in mixers[layer].cache_layout.values()} for layers in kinds]
    # A page passes from group to group with its old contents, which in another dtype could read as NaN.
    if any(len(own) > 1 for own in tensors) or len({one.dtype for own in tensors for one in own}) > 1:
        raise StartupError(
            "this model's kinds of attention layers can't share a KV cache: "
            "each kind's tensors must have one size, and all one dtype"
        )
    return [
        LayerKind(mixers[layers[0]].window, layers, math.prod(one.shape), len(mixers[layers[0]].cache_layout))
        for layers, (one,) in zip(kinds, tensors, strict=True)
    ]
