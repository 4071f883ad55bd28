"""The memory plan: arithmetic on a weightless model, done before anything is allocated."""

import logging
import math
import os
from dataclasses import dataclass

import torch

from minisgl.attention.selection import Backends
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.core.plan import Capacity
from minisgl.layers.weights import Placement
from minisgl.models.decoder import Decoder

logger = logging.getLogger(__name__)

GIB = 2**30
_MAX_CELLS = 2**31 - 1  # they are numbered in int32
# Tokens in a step that streams wait for: some tens of milliseconds on a GPU, or a second on a CPU.
_MIXED_TOKENS_GPU, _MIXED_TOKENS_CPU = 1792, 256
_CPU_POOL_BYTES, _CPU_POOL_TOKENS = GIB * 3 // 4, 8192
_WORKSPACE_BYTES = GIB // 2  # cuBLAS, compiled kernels, the graphs themselves and the allocator's rounding


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    max_graph_rows: int
    weight_bytes: int
    kv_bytes: int
    buffer_bytes: int  # tables, graphs and the largest step's activations

    def __str__(self) -> str:
        capacity = self.capacity
        return (
            f"weights {self.weight_bytes / GIB:.2f} GiB, buffers {self.buffer_bytes / GIB:.2f} GiB, "
            f"KV {self.kv_bytes / GIB:.2f} GiB for {capacity.num_pages * capacity.page_size} tokens "
            f"in pages of {capacity.page_size}, context {capacity.max_seq_len}"
        )


def plan_memory(
    config: Config, spec: ModelSpec, model: Decoder, placement: Placement, backends: Backends
) -> MemoryPlan:
    """Weights and buffers come first, and KV takes what is left. All ranks arrive at the same capacity."""
    on_gpu = placement.device.type == "cuda"
    memory = _memory_of_a_rank(config, placement)
    context = config.max_seq_len_override or spec.max_positions
    slots, page_size = config.max_running_requests, backends.page_size
    prefill_tokens = min(config.max_prefill_length, slots * context)
    mixed_tokens = min(prefill_tokens, _MIXED_TOKENS_GPU if on_gpu else _MIXED_TOKENS_CPU)
    graph_rows = min(slots, _max_graph_rows(config, memory)) if on_gpu else 0

    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    if not on_gpu and spec.tied_embeddings:
        weight_bytes += model.head.weight.nbytes  # its packed copy
    token_bytes = sum(
        math.prod(buffer.shape) * buffer.dtype.itemsize
        for layer in model.attention_layers()
        for buffer in layer.cache_layout.values()
    )
    table_width = -(-min(context, memory // token_bytes) // page_size)
    graph_tokens = max(graph_rows, mixed_tokens) if graph_rows else 0
    scratch_tokens = max(backends.prefill.scratch_tokens(context), backends.decode.scratch_tokens(context))
    buffer_bytes = (
        4 * slots * (table_width + spec.vocab_size)  # the page table and the penalties' token counts
        + _activation_bytes(spec, placement) * (prefill_tokens + slots + graph_tokens)
        + 4 * slots * spec.vocab_size * (1 if placement.group.size == 1 else 6)  # logits, and their gathering
        + token_bytes // spec.num_layers * min(scratch_tokens, memory // token_bytes)
        + (_WORKSPACE_BYTES if on_gpu else 0)
    )
    fixed_bytes = weight_bytes + buffer_bytes

    # One page more is allocated than is counted: the spare, for rows that pad a graph.
    if config.num_pages:
        num_pages = -(-config.num_pages * (config.page_size or 1) // page_size)
    elif on_gpu:
        num_pages = (int(memory * config.memory_ratio) - fixed_bytes) // (token_bytes * page_size) - 1
    else:
        # A CPU's memory is shared with everything else, so the pool stays modest.
        wanted = config.max_seq_len_override or min(context, _CPU_POOL_TOKENS)
        tokens = min(max(wanted, _CPU_POOL_BYTES // token_bytes), (memory - fixed_bytes) // 2 // token_bytes)
        num_pages = -(-tokens // page_size)
    num_pages = placement.group.smallest(min(num_pages, _MAX_CELLS // page_size - 1))
    kv_bytes = (max(num_pages, 1) + 1) * page_size * token_bytes
    if num_pages < 1 or fixed_bytes + kv_bytes > memory:
        share = f" x --memory-ratio {config.memory_ratio}" if on_gpu and not config.num_pages else ""
        raise StartupError(
            f"not enough memory: weights {weight_bytes / GIB:.2f} + buffers {buffer_bytes / GIB:.2f} + "
            f"KV {kv_bytes / GIB:.2f} GiB must fit in {memory / GIB:.2f} GiB{share}; "
            "see --num-pages, --max-prefill-length, --max-running-requests, --dtype and --tp"
        )

    context = _served_context(context, spec.max_positions, num_pages * page_size)
    capacity = Capacity(num_pages, page_size, slots, context, prefill_tokens, mixed_tokens)
    return MemoryPlan(capacity, graph_rows, weight_bytes, kv_bytes, buffer_bytes)


def allocate_cache(model: Decoder, capacity: Capacity, device: torch.device) -> None:
    # Left unwritten, a page costs a CPU nothing until it is used. Library kernels may read past a row's end,
    # where a stray NaN would survive its weight of zero.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    for layer in model.attention_layers():
        layer.cache = {
            name: allocate(capacity.num_pages + 1, capacity.page_size, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layer.cache_layout.items()
        }


def _max_graph_rows(config: Config, memory: int) -> int:
    if config.cuda_graph_max_bs is not None:
        return config.cuda_graph_max_bs
    return 512 if memory > 60 * GIB else 256 if memory > 20 * GIB else 64


def _activation_bytes(spec: ModelSpec, placement: Placement) -> int:
    """For one token. The allocator keeps a freed tensor for its own size, so all of a block's add up."""
    shared = (3 * spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim + 3 * spec.mlp_size
    whole = 5 * spec.hidden_size
    if experts := spec.experts:
        shared += experts.per_token * experts.mlp_size
        whole += experts.per_token * spec.hidden_size + 3 * experts.count
    return (whole + shared // placement.group.size) * placement.dtype.itemsize + 4 * spec.head_dim


def _served_context(context: int, trained: int, pool_tokens: int) -> int:
    if context > trained:
        logger.warning("The context of %d is above the model's own %d; output may degrade", context, trained)
    if context > pool_tokens:
        logger.warning("The context is capped from %d to the KV cache's %d tokens", context, pool_tokens)
    return min(context, pool_tokens)


def _memory_of_a_rank(config: Config, placement: Placement) -> int:
    """The least that any rank has. Ranks on one card, or on a CPU, take equal parts."""
    group = placement.group
    if placement.device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // group.size
    torch.cuda.empty_cache()
    neighbours = config.gpus.count(config.gpus[group.rank])
    return group.smallest(torch.cuda.mem_get_info(placement.device)[0] // neighbours)
