"""The memory plan: arithmetic on a weightless model, done before anything is allocated."""

import logging
import math
import os
from dataclasses import dataclass

import torch

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.core.plan import Capacity
from minisgl.layers.weights import Placement
from minisgl.models.decoder import Decoder

logger = logging.getLogger(__name__)

GIB = 2**30
_FAST_PAGE_SIZE = 16
_MAX_CELLS = 2**31 - 1  # they are numbered in int32
# Prompt tokens in a step that streams wait for: some tens of milliseconds on a GPU, or a second on a CPU.
_MIXED_PREFILL_TOKENS_GPU, _MIXED_PREFILL_TOKENS_CPU = 2048, 256
_CPU_POOL_BYTES, _CPU_POOL_TOKENS = GIB * 3 // 4, 8192
_WORKSPACE_BYTES = GIB // 4  # cuBLAS, compiled kernels, the graphs themselves and the allocator's rounding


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


def plan_memory(config: Config, spec: ModelSpec, model: Decoder, placement: Placement) -> MemoryPlan:
    """Weights and buffers come first, and KV takes what is left."""
    on_gpu = placement.device.type == "cuda"
    memory = _free_gpu_memory(placement.device) if on_gpu else _host_memory()
    context = config.max_seq_len_override or spec.max_positions
    slots, page_size = config.max_running_requests, _page_size(config)
    prefill_tokens = min(config.max_prefill_length, slots * context)
    graph_rows = min(slots, _max_graph_rows(config, memory)) if on_gpu else 0

    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    token_bytes = sum(
        math.prod(buffer.shape) * buffer.dtype.itemsize
        for layer in model.attention_layers()
        for buffer in layer.cache_layout.values()
    )
    table_width = -(-min(context, memory // token_bytes) // page_size)
    buffer_bytes = (
        4 * slots * (table_width + spec.vocab_size)  # the page table and the penalties' token counts
        + _activation_bytes(spec, placement.dtype) * (prefill_tokens + slots + graph_rows)
        + 4 * slots * spec.vocab_size  # logits
        + (_WORKSPACE_BYTES if on_gpu else 0)
    )
    fixed_bytes = weight_bytes + buffer_bytes

    # One page more is allocated than is counted: the spare, for rows that pad a graph.
    if config.num_pages:
        num_pages = config.num_pages * (config.page_size or 1) // page_size
    elif on_gpu:
        num_pages = (int(memory * config.memory_ratio) - fixed_bytes) // (token_bytes * page_size) - 1
    else:
        # A CPU's memory is shared with everything else, so the pool stays modest.
        wanted = config.max_seq_len_override or min(context, _CPU_POOL_TOKENS)
        tokens = min(max(wanted, _CPU_POOL_BYTES // token_bytes), (memory - fixed_bytes) // 2 // token_bytes)
        num_pages = -(-tokens // page_size)
    num_pages = min(num_pages, _MAX_CELLS // page_size - 1)
    kv_bytes = (max(num_pages, 1) + 1) * page_size * token_bytes
    if num_pages < 1 or fixed_bytes + kv_bytes > memory:
        share = f" x --memory-ratio {config.memory_ratio}" if on_gpu and not config.num_pages else ""
        raise StartupError(
            f"not enough memory: weights {weight_bytes / GIB:.2f} + buffers {buffer_bytes / GIB:.2f} + "
            f"KV {kv_bytes / GIB:.2f} GiB must fit in {memory / GIB:.2f} GiB{share}; "
            "see --num-pages, --max-prefill-length, --max-running-requests and --dtype"
        )

    mixed_tokens = min(prefill_tokens, _MIXED_PREFILL_TOKENS_GPU if on_gpu else _MIXED_PREFILL_TOKENS_CPU)
    context = _served_context(context, spec.max_positions, num_pages * page_size)
    capacity = Capacity(num_pages, page_size, slots, context, prefill_tokens, mixed_tokens)
    return MemoryPlan(capacity, graph_rows, weight_bytes, kv_bytes, buffer_bytes)


def allocate_cache(model: Decoder, capacity: Capacity, device: torch.device) -> None:
    # Left unwritten, a page costs a CPU nothing until it is used.
    for layer in model.attention_layers():
        layer.cache = {
            name: torch.empty(capacity.num_pages + 1, capacity.page_size, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layer.cache_layout.items()
        }


def _page_size(config: Config) -> int:
    """Without the flag: the fast size, or its largest factor that keeps --num-pages tokens exactly."""
    return config.page_size or math.gcd(_FAST_PAGE_SIZE, config.num_pages or 0)


def _max_graph_rows(config: Config, memory: int) -> int:
    if config.cuda_graph_max_bs is not None:
        return config.cuda_graph_max_bs
    return 512 if memory > 60 * GIB else 256 if memory > 20 * GIB else 64


def _activation_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """For one token. The allocator keeps a freed tensor for its own size, so all of a block's add up."""
    attention = (3 * spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    return (5 * spec.hidden_size + attention + 3 * spec.mlp_size) * dtype.itemsize + 4 * spec.head_dim


def _served_context(context: int, trained: int, pool_tokens: int) -> int:
    if context > trained:
        logger.warning("The context of %d is above the model's own %d; output may degrade", context, trained)
    if context > pool_tokens:
        logger.warning("The context is capped from %d to the KV cache's %d tokens", context, pool_tokens)
    return min(context, pool_tokens)


def _free_gpu_memory(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
