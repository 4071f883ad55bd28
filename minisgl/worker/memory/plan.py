"""Plans device memory: how much the weights and buffers take, and how many KV pages fit in the rest.

The plan is computed from a model on the meta device, before anything is allocated. There is no profiling run.
"""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from msgspec.structs import replace

from minisgl.attention.backend import MixerBackend
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.cdiv import cdiv
from minisgl.core.model_spec import ModelSpec
from minisgl.core.plan import MAX_ROW_SNAPSHOTS, Capacity
from minisgl.kvcache.groups import longest_sequence, pages_for
from minisgl.layers.weights import Runtime, pieces_of
from minisgl.models.decoder import Model
from minisgl.worker.lora.adapters import Adapters
from minisgl.worker.memory.kv_layout import KVLayout
from minisgl.worker.memory.sizes import fixed_parts
from minisgl.worker.memory.states import block_bytes, count_blocks, slots_for

if TYPE_CHECKING:
    from minisgl.worker.images import ImagePlan

logger = logging.getLogger(__name__)

GIB = 2**30
_MAX_KV_INDEX = 2**31 - 1  # KV indices are int32
# The token budget of a step that has decodes, which bounds their inter-token latency:
# some tens of milliseconds on a GPU, or a second on a CPU.
_MIXED_TOKENS_GPU, _MIXED_TOKENS_CPU = 1792, 256
_CPU_POOL_BYTES, _CPU_POOL_TOKENS = GIB * 3 // 4, 8192
_CPU_STATE_BYTES = GIB
# Multiply-adds per step: some seconds on a laptop, so that a long prompt is not taken for a hang.
_CPU_STEP_MULTIPLY_ADDS = 2**38
_MAX_DRAFT_TOKENS, _MAX_HYBRID_DRAFT_TOKENS = 32, 12  # in a step. In a hybrid, each needs a state block
_MAX_REQUEST_DRAFT_TOKENS = 7  # with the request's own token, they fill a CUDA graph of 8 rows
_ROW_COST_GPU, _ROW_COST_CPU = 0.02, 0.06  # one more row's cost, as a fraction of a small decode step
_CONTEXT_BYTES = GIB * 6 // 10  # the CUDA context, which a GPU's nominal size includes


@dataclass(frozen=True)
class Budget:
    """The memory available to one rank. With --gpu-memory-gib it describes a GPU that need not be present."""

    free_bytes: int
    on_gpu: bool


@dataclass(frozen=True)
class MemoryPlan:
    """The limits that the scheduler must keep to, and the memory that they take. Prints as a table."""

    capacity: Capacity
    max_graph_rows: int
    parts: dict[str, int]  # bytes
    budget: Budget
    kv_padding: float = 0.0  # the fraction of the KV cache that only makes the groups' pages equal

    def __str__(self) -> str:
        capacity, total = self.capacity, sum(self.parts.values())
        padding = f"; {self.kv_padding:.0%} is padding" if self.kv_padding else ""
        notes = {
            "KV": f"for {capacity.num_pages * capacity.page_size} tokens in pages of {capacity.page_size}, "
            f"context {capacity.max_seq_len}{_gain_from_windows(capacity)}{padding}",
            "states": f"for {capacity.num_states}: {capacity.num_slots} requests at most, and snapshots",
            "total": f"of {self.budget.free_bytes / GIB:.2f} GiB",
        }
        return "\n".join(
            f"  {name:<12}{size / GIB:7.2f} GiB {notes.get(name, '')}".rstrip()
            for name, size in (self.parts | {"total": total}).items()
        )


def _gain_from_windows(capacity: Capacity) -> str:
    """The table's note on how many tokens fit, given that sliding-window layers free their old pages."""
    if not any(capacity.windows):
        return ""
    sequences = capacity.pool_size / pages_for(capacity.max_seq_len, capacity)
    return f"; with its windows, {int(sequences * capacity.max_seq_len)} tokens in sequences that long"


def measure_budget(config: Config, runtime: Runtime) -> Budget:
    """Return the free memory of the rank that has least. Ranks that share a GPU, or the CPU, divide it
    evenly.
    """
    group = runtime.group
    if config.gpu_memory_gib:
        return Budget(max(1, int(config.gpu_memory_gib * GIB) - _CONTEXT_BYTES), on_gpu=True)
    if runtime.device.type != "cuda":
        return Budget(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // group.size, on_gpu=False)
    torch.cuda.empty_cache()
    neighbours = config.gpus.count(config.gpus[group.rank])
    return Budget(group.all_reduce_min(torch.cuda.mem_get_info(runtime.device)[0] // neighbours), on_gpu=True)


def plan_memory(
    config: Config,
    runtime: Runtime,
    backends: list[list[MixerBackend[Any]]],
    budget: Budget,
    models: list[Model],
    layouts: list[KVLayout],
    images: "ImagePlan | None" = None,
) -> MemoryPlan:
    """Size the KV cache to what the weights and buffers leave. All ranks arrive at the same capacity.

    `models` is the target model, then any draft model. `backends` and `layouts` have an entry for each.
    Raises StartupError if they don't fit.
    """
    on_gpu, memory, spec = budget.on_gpu, budget.free_bytes, models[0].spec
    context = config.max_seq_len_override or spec.max_positions
    slots, page_size = config.max_running_requests, backends[0][0].page_size
    prefill_tokens = min(config.max_prefill_length, slots * context)
    if not on_gpu:
        num_weights = sum(math.prod(piece.held_shape) for piece in pieces_of(models[0]))
        prefill_tokens = min(
            prefill_tokens, runtime.group.all_reduce_min(max(128, _CPU_STEP_MULTIPLY_ADDS // num_weights))
        )
    mixed_tokens = min(prefill_tokens, _MIXED_TOKENS_GPU if on_gpu else _MIXED_TOKENS_CPU)
    graph_rows = min(slots, _max_graph_rows(config, memory)) if on_gpu else 0
    draft_tokens = max_draft_tokens(config)
    wanted = config.speculative_num_steps
    request_draft_tokens = min(draft_tokens if wanted is None else wanted, _MAX_REQUEST_DRAFT_TOKENS)
    if block_size := block_bytes(models[0].mixers):
        draft_tokens = min(draft_tokens, _MAX_HYBRID_DRAFT_TOKENS)
        request_draft_tokens = min(request_draft_tokens, MAX_ROW_SNAPSHOTS)
    graph_rows += draft_tokens if graph_rows else 0

    token_bytes, windows = sum(layout.token_bytes for layout in layouts), layouts[0].windows
    most_pages = memory // (token_bytes * page_size)
    capacity = Capacity(
        most_pages,
        page_size,
        slots,
        0,
        prefill_tokens,
        mixed_tokens,
        draft_tokens,
        request_draft_tokens,
        windows=windows,
        max_adapters=config.max_loras * config.enable_lora,
    )
    if images:  # a CPU takes seconds for one, so it encodes no more in a step
        capacity = replace(capacity, images=images.limits(mixed_tokens if on_gpu else 0))
    optional = images.parts(capacity) if images else {}
    if config.enable_lora:
        on_meta = dataclasses.replace(runtime, device=torch.device("meta"))
        optional["adapters"] = Adapters(models[0], on_meta, config, capacity).nbytes
    # Size the page tables for the longest sequence that would fit if all memory were KV cache.
    capacity = replace(capacity, max_seq_len=longest_sequence(capacity, context))
    if block_size:

        def room_beside(count: int) -> int:
            fewer = replace(capacity, num_slots=count)
            fixed = (
                fixed_parts(models, runtime, backends, fewer, min(graph_rows, count + draft_tokens))
                | optional
            )
            return _room_for_states(config, budget, sum(fixed.values()), token_bytes)

        states = runtime.group.all_reduce_min(
            config.num_states or count_blocks(room_beside, block_size, slots)
        )
        capacity = replace(capacity, num_states=states, num_slots=min(slots, slots_for(states)))
        graph_rows = min(graph_rows, capacity.num_slots + draft_tokens)
    parts = fixed_parts(models, runtime, backends, capacity, graph_rows) | optional
    fixed_bytes = sum(parts.values())

    # One extra page is allocated beyond `num_pages`, for the rows that pad a CUDA graph.
    if config.num_pages:
        num_pages = cdiv(config.num_pages * (config.page_size or 1), page_size)
    elif on_gpu:
        num_pages = (int(memory * config.memory_ratio) - fixed_bytes) // (token_bytes * page_size) - 1
    else:
        # A CPU's memory is shared with everything else, so the pool stays modest.
        wanted = config.max_seq_len_override or min(context, _CPU_POOL_TOKENS)
        tokens = min(max(wanted, _CPU_POOL_BYTES // token_bytes), (memory - fixed_bytes) // 2 // token_bytes)
        num_pages = cdiv(tokens, page_size)
    indexable = _MAX_KV_INDEX // (page_size * len(windows) * max(layouts[0].strides)) - 1
    num_pages = runtime.group.all_reduce_min(min(num_pages, indexable))
    kv_bytes = (max(num_pages, 1) + 1) * page_size * token_bytes
    if num_pages < 1 or fixed_bytes + kv_bytes > memory:
        _refuse(config, spec, parts | {"KV": kv_bytes}, budget, token_bytes)

    if capacity.num_slots < slots:
        logger.warning(
            "--max-running-requests is lowered from %d to %d: a request's recurrent state takes %.1f MiB, "
            "and there are %d, snapshots included. --num-states trades them against KV",
            *(slots, capacity.num_slots, block_size / 2**20, capacity.num_states),
        )
    yields_to_states = on_gpu and not config.num_pages and capacity.num_states > 2
    remedy = f"; --num-states below {capacity.num_states} leaves it more" if yields_to_states else ""
    capacity = replace(capacity, num_pages=num_pages)
    capacity = replace(
        capacity,
        max_seq_len=_served_context(context, spec.max_positions, longest_sequence(capacity, context), remedy),
        row_cost=_ROW_COST_GPU if on_gpu else _ROW_COST_CPU,
        # A small model's step takes longer than its size suggests, since it is bound by launches.
        draft_cost=min(1, 0.05 + 1.5 * parts["draft"] / parts["weights"]) if "draft" in parts else 0,
        # A CPU gains nothing from overlap, and other libraries' kernels need exact lengths on the host.
        overlaps_drafts=on_gpu and all(backend.plans_on_device for backend in backends[0]),
        key_shift=int(bool(models[-1].spec.drafter)),
    )
    padding = 1 - sum(layout.used_bytes for layout in layouts) / token_bytes
    return MemoryPlan(capacity, graph_rows, parts | {"KV": kv_bytes}, budget, padding)


def _room_for_states(config: Config, budget: Budget, fixed_bytes: int, token_bytes: int) -> int:
    """The bytes that a hybrid's states may take. Short requests need states most, and long ones KV."""
    left = int(budget.free_bytes * (config.memory_ratio if budget.on_gpu else 1)) - fixed_bytes
    if not budget.on_gpu:
        return min(left // 4, _CPU_STATE_BYTES)
    return left - config.num_pages * (config.page_size or 1) * token_bytes if config.num_pages else left // 2


def max_draft_tokens(config: Config) -> int:
    """The most draft tokens that one step may verify, over all requests."""
    return _MAX_DRAFT_TOKENS if config.speculative_algorithm else 0


def _refuse(
    config: Config, spec: ModelSpec, parts: dict[str, int], budget: Budget, token_bytes: int
) -> NoReturn:
    """Raise the not-enough-memory error, with the sizes and the flag that would help most."""
    weights, kv, total, memory = parts["weights"], parts["KV"], sum(parts.values()), budget.free_bytes
    uses_ratio = budget.on_gpu and not config.num_pages
    room = memory * (config.memory_ratio if uses_ratio else 1)
    for_kv = 0.99 * (memory - total + kv)
    if "states" in parts and budget.on_gpu and not config.num_states:  # else only one request could run
        for_kv = (memory * config.memory_ratio - total + kv + parts["states"]) / 2
    # Advise a multiple of 16: another count could change the page size, and with it the tables' memory.
    pages = int(for_kv) // (token_bytes * (config.page_size or 1)) // 16 * 16
    if config.num_pages and pages > 0:
        advice = f"--num-pages {pages} would fit"
    elif config.num_states and total - parts.get("states", 0) < room:
        advice = "lower --num-states"
    elif uses_ratio and (ratio := math.ceil(100 * total / memory) + 2) <= 98:
        advice = f"--memory-ratio {ratio / 100} or more would fit"
    elif weights < 0.95 * room:
        advice = "lower --max-prefill-length, --max-running-requests and --graph"
    else:
        enough = [n for n in spec.rank_counts if weights * config.tensor_parallel_size / n < 0.9 * room]
        advice = f"--tp {enough[0]} would hold the weights" if enough and budget.on_gpu else "see --dtype"
    if "tower" in parts:
        advice += f" (--language-model-only frees {(parts['tower'] + parts['images']) / GIB:.2f} GiB)"
    if config.dry_run and not budget.on_gpu:
        advice += ". That is this machine's memory; --gpu-memory-gib plans for a GPU"
    share = f" x --memory-ratio {config.memory_ratio}" if uses_ratio else ""
    raise StartupError(
        f"not enough memory: weights {weights / GIB:.2f} + buffers {(total - weights - kv) / GIB:.2f} + "
        f"KV {kv / GIB:.2f} GiB must fit in {memory / GIB:.2f} GiB{share}; {advice}"
    )


def _max_graph_rows(config: Config, memory: int) -> int:
    """The largest decode batch to capture a CUDA graph for."""
    if config.cuda_graph_max_bs is not None:
        return config.cuda_graph_max_bs
    return 512 if memory > 60 * GIB else 256 if memory > 20 * GIB else 64


def _served_context(context: int, trained: int, pool_tokens: int, remedy: str) -> int:
    """Cap the context at what the KV cache holds. Warns of that, and of exceeding the trained length."""
    if context > trained:
        logger.warning("The context of %d is above the model's own %d; output may degrade", context, trained)
    if context > pool_tokens:
        logger.warning(
            "The context is capped from %d to the KV cache's %d tokens%s", context, pool_tokens, remedy
        )
    return min(context, pool_tokens)
