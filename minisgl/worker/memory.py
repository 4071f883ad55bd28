"""The memory plan: arithmetic on a weightless model, done before anything is allocated."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from typing import NoReturn

import torch
from msgspec.structs import replace

from minisgl.attention.selection import Backends
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.core.plan import Capacity
from minisgl.distributed.group import Group
from minisgl.layers.weights import Placement, weights_of
from minisgl.models.decoder import Decoder
from minisgl_kernels.indexer import SCRATCH_SCORES

logger = logging.getLogger(__name__)

GIB = 2**30
_MAX_CELLS = 2**31 - 1  # they are numbered in int32
# Tokens in a step that streams wait for: some tens of milliseconds on a GPU, or a second on a CPU.
_MIXED_TOKENS_GPU, _MIXED_TOKENS_CPU = 1792, 256
_CPU_POOL_BYTES, _CPU_POOL_TOKENS = GIB * 3 // 4, 8192
_CPU_STEP_PRODUCTS = 2**38  # some seconds on a laptop, so that a long prompt is not taken for a stuck step
_MAX_PROPOSALS = 32
_ROW_COST_GPU, _ROW_COST_CPU = 0.02, 0.06  # what a row adds to a step of few rows
_MIN_LOGIT_ROWS = 64  # a prompt is scored this many tokens at a time, or one for each slot
_CONTEXT_BYTES = GIB * 6 // 10  # what CUDA takes of a card before we can measure
_WORKSPACE_BYTES = GIB // 2  # cuBLAS, compiled kernels, the graphs themselves and the allocator's rounding


@dataclass(frozen=True)
class Budget:
    """The memory that a rank has. It need not be on this machine."""

    free_bytes: int
    on_gpu: bool


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    max_graph_rows: int
    parts: dict[str, int]  # bytes
    budget: Budget

    def __str__(self) -> str:
        capacity, total = self.capacity, sum(self.parts.values())
        notes = {
            "KV": f"for {capacity.num_pages * capacity.page_size} tokens in pages of {capacity.page_size}, "
            f"context {capacity.max_seq_len}",
            "total": f"of {self.budget.free_bytes / GIB:.2f} GiB",
        }
        return "\n".join(
            f"  {name:<12}{size / GIB:7.2f} GiB {notes.get(name, '')}".rstrip()
            for name, size in (self.parts | {"total": total}).items()
        )


def measure_budget(config: Config, placement: Placement) -> Budget:
    """The least that any rank has. Ranks on one card, or on a CPU, take equal parts."""
    group = placement.group
    if config.gpu_memory_gib:
        return Budget(max(1, int(config.gpu_memory_gib * GIB) - _CONTEXT_BYTES), on_gpu=True)
    if placement.device.type != "cuda":
        return Budget(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // group.size, on_gpu=False)
    torch.cuda.empty_cache()
    neighbours = config.gpus.count(config.gpus[group.rank])
    return Budget(group.smallest(torch.cuda.mem_get_info(placement.device)[0] // neighbours), on_gpu=True)


def plan_memory(
    config: Config,
    placement: Placement,
    backends: Backends,
    budget: Budget,
    model: Decoder,
    draft: Decoder | None = None,
) -> MemoryPlan:
    """Weights and buffers come first, and KV takes what is left. All ranks arrive at the same capacity."""
    on_gpu, memory, spec = budget.on_gpu, budget.free_bytes, model.spec
    context = config.max_seq_len_override or spec.max_positions
    slots, page_size = config.max_running_requests, backends.page_size
    prefill_tokens = min(config.max_prefill_length, slots * context)
    if not on_gpu:
        num_weights = sum(weight.numel() for weight in model.parameters())
        prefill_tokens = min(
            prefill_tokens, placement.group.smallest(max(128, _CPU_STEP_PRODUCTS // num_weights))
        )
    mixed_tokens = min(prefill_tokens, _MIXED_TOKENS_GPU if on_gpu else _MIXED_TOKENS_CPU)
    graph_rows = min(slots, _max_graph_rows(config, memory)) if on_gpu else 0
    proposals = max_proposals(config)
    graph_rows += proposals if graph_rows else 0

    weight_bytes = _weight_bytes(model, on_gpu)
    draft_bytes = _weight_bytes(draft, on_gpu) if draft else 0
    token_bytes = sum(
        math.prod(buffer.shape) * buffer.dtype.itemsize
        for one in filter(None, (model, draft))
        for layer in one.attention_layers()
        for buffer in layer.cache_layout.values()
    )
    table_width = -(-min(context, memory // token_bytes) // page_size)
    graph_tokens = max(graph_rows, mixed_tokens) if graph_rows else 0
    scratch_tokens = max(backends.prefill.scratch_tokens(context), backends.decode.scratch_tokens(context))
    scratch_bytes = token_bytes // spec.num_layers * min(scratch_tokens, memory // token_bytes)
    scratch_bytes *= 1 + placement.dtype.itemsize if placement.fp8_cache else 1  # the copy is widened
    index_bytes = 4 * max(SCRATCH_SCORES, context) if spec.latent else 0
    token_activation_bytes = _activation_bytes(spec, placement)
    if draft:
        token_activation_bytes += _activation_bytes(draft.spec, dataclasses.replace(placement, group=Group()))
    logit_bytes = logprob_bytes = 4 * logit_rows(slots, proposals) * spec.vocab_size
    logprob_bytes *= 2 if proposals else 1  # and each row's own token counts
    gathered_logit_bytes = 5 * logit_bytes // 2 if placement.group.size > 1 else 0
    parts = {
        "weights": weight_bytes,
        **({"draft": draft_bytes} if draft else {}),
        "KV": 0,
        "tables": 4 * slots * table_width + 2 * logit_bytes,  # pages, logits, and the penalties' token counts
        "activations": token_activation_bytes * (prefill_tokens + slots)
        + gathered_logit_bytes
        + logprob_bytes,
        "graphs": token_activation_bytes * graph_tokens + gathered_logit_bytes + index_bytes
        if graph_rows
        else 0,
        "workspaces": scratch_bytes + index_bytes + (_WORKSPACE_BYTES if on_gpu else 0),
    }
    fixed_bytes = sum(parts.values())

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
        _refuse(config, spec, parts | {"KV": kv_bytes}, budget, token_bytes)

    context = _served_context(context, spec.max_positions, num_pages * page_size)
    capacity = Capacity(num_pages, page_size, slots, context, prefill_tokens, mixed_tokens)
    if proposals:
        # A small model's step takes longer than its size suggests, since it is bound by launches.
        draft_cost = min(1, 0.05 + 1.5 * draft_bytes / weight_bytes) if draft else 0
        row_cost = _ROW_COST_GPU if on_gpu else _ROW_COST_CPU
        capacity = replace(capacity, max_proposals=proposals, row_cost=row_cost, draft_cost=draft_cost)
    return MemoryPlan(capacity, graph_rows, parts | {"KV": kv_bytes}, budget)


def max_proposals(config: Config) -> int:
    return _MAX_PROPOSALS if config.speculative_algorithm else 0


def logit_rows(slots: int, proposals: int) -> int:
    return max(slots + proposals, _MIN_LOGIT_ROWS)


def allocate_cache(model: Decoder, capacity: Capacity, device: torch.device) -> None:
    # Left unwritten, a page costs a CPU nothing until it is used. Library kernels may read past a row's end,
    # where a stray NaN would survive its weight of zero.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    for layer in model.attention_layers():
        layer.cache = {
            name: allocate(capacity.num_pages + 1, capacity.page_size, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layer.cache_layout.items()
        }


def _refuse(
    config: Config, spec: ModelSpec, parts: dict[str, int], budget: Budget, token_bytes: int
) -> NoReturn:
    """With the numbers, and the flag that would help most."""
    weights, kv, total, memory = parts["weights"], parts["KV"], sum(parts.values()), budget.free_bytes
    uses_ratio = budget.on_gpu and not config.num_pages
    room = memory * (config.memory_ratio if uses_ratio else 1)
    # A multiple of 16 keeps the page size, on which the tables depend.
    pages = int(0.99 * (memory - total + kv)) // (token_bytes * (config.page_size or 1)) // 16 * 16
    if config.num_pages and pages > 0:
        advice = f"--num-pages {pages} would fit"
    elif uses_ratio and (ratio := math.ceil(100 * total / memory) + 2) <= 98:
        advice = f"--memory-ratio {ratio / 100} or more would fit"
    elif weights < 0.95 * room:
        advice = "lower --max-prefill-length, --max-running-requests and --graph"
    else:
        enough = [n for n in spec.rank_counts if weights * config.tensor_parallel_size / n < 0.9 * room]
        advice = f"--tp {enough[0]} would hold the weights" if enough and budget.on_gpu else "see --dtype"
    share = f" x --memory-ratio {config.memory_ratio}" if uses_ratio else ""
    raise StartupError(
        f"not enough memory: weights {weights / GIB:.2f} + buffers {(total - weights - kv) / GIB:.2f} + "
        f"KV {kv / GIB:.2f} GiB must fit in {memory / GIB:.2f} GiB{share}; {advice}"
    )


def _max_graph_rows(config: Config, memory: int) -> int:
    if config.cuda_graph_max_bs is not None:
        return config.cuda_graph_max_bs
    return 512 if memory > 60 * GIB else 256 if memory > 20 * GIB else 64


def _weight_bytes(model: Decoder, on_gpu: bool) -> int:
    packed_copy = model.head.weight.nbytes if model.spec.tied_embeddings and not on_gpu else 0
    return sum(weight.total_bytes for weight in weights_of(model)) + packed_copy


def _activation_bytes(spec: ModelSpec, placement: Placement) -> int:
    """For one token. The allocator keeps a freed tensor for its own size, so all of a block's add up."""
    shared = (3 * spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim + 3 * spec.mlp_size
    whole = 5 * spec.hidden_size
    if experts := spec.experts:
        shared += experts.per_token * experts.mlp_size
        whole += experts.per_token * spec.hidden_size + 3 * experts.count
        if experts.sigmoid:
            whole += 2 * spec.hidden_size  # the router's inputs, in float32
    if placement.group.sums_in_order:
        whole += placement.group.size * spec.hidden_size
    if latent := spec.latent:
        shared += 2 * spec.num_heads * latent.rank
        whole += 3 * latent.query_rank + latent.index_heads * latent.index_size + 4 * latent.index_top
    if placement.format_of and spec.quantisation:  # inputs in FP8, and products that can't be added in place
        shared, whole = shared + spec.mlp_size // 2, whole + 2 * spec.hidden_size
    return (whole + shared // placement.group.size) * placement.dtype.itemsize + 4 * spec.head_dim


def _served_context(context: int, trained: int, pool_tokens: int) -> int:
    if context > trained:
        logger.warning("The context of %d is above the model's own %d; output may degrade", context, trained)
    if context > pool_tokens:
        logger.warning("The context is capped from %d to the KV cache's %d tokens", context, pool_tokens)
    return min(context, pool_tokens)
