"""Adds up the memory that a model's layers declare, on a copy of it that has no weights."""

from typing import Any

from minisgl.attention.backend import MixerBackend
from minisgl.core.cdiv import cdiv
from minisgl.core.plan import Capacity
from minisgl.layers.linear import Linear
from minisgl.layers.mixers.mixer import Mixer
from minisgl.layers.weights import Runtime, weight_bytes
from minisgl.models.decoder import Model
from minisgl.worker.memory.states import block_bytes, count_all_blocks
from minisgl_kernels.card import card_of

_MIN_LOGIT_ROWS = 64  # a prompt is scored this many tokens at a time, or one for each slot
_WORKSPACE_BYTES = 2**29  # cuBLAS, compiled kernels, the graphs themselves and the allocator's rounding


def logit_rows(capacity: Capacity) -> int:
    return max(capacity.num_slots + capacity.max_draft_tokens, _MIN_LOGIT_ROWS)


def _layer_bytes(mixer: Mixer[Any]) -> int:
    return sum(buffer.num_bytes for buffer in mixer.cache_layout.values())


def fixed_parts(
    models: list[Model],
    runtime: Runtime,
    backends: list[list[MixerBackend[Any]]],
    capacity: Capacity,
    graph_rows: int,
) -> dict[str, int]:
    """The bytes of everything but the KV cache, which gets what these leave. A second model is the draft."""
    (model, *drafts), on_gpu = models, runtime.device.type != "cpu"
    context, per_token = capacity.max_seq_len, sum(one.activation_bytes for one in models)
    logits = 4 * logit_rows(capacity) * model.spec.output_size
    logprobs = logits * (2 if capacity.max_draft_tokens else 1)  # and the penalties' counts
    gathered = 5 * logits // 2 if runtime.group.size > 1 else 0
    copied_tokens = max(backend.scratch_tokens(context) for backend in backends[0])
    widening = 1 + runtime.dtype.itemsize if runtime.fp8_cache else 1
    scratch = max(_layer_bytes(mixer) for one in models for mixer in one.mixers) * copied_tokens * widening
    workspace = max(backend.workspace_bytes(context) for own in backends for backend in own)
    workspace += max(
        layer.weight.format.workspace_bytes(layer.weight.tensors, runtime.dtype, card_of(runtime.device))
        for one in models
        for layer in one.modules()
        if isinstance(layer, Linear)
    )
    graphs = per_token * max(graph_rows, capacity.max_mixed_step_tokens) + gathered + workspace
    # Rolling a state back takes one block more than those that are kept.
    num_blocks = count_all_blocks(capacity) + bool(capacity.max_draft_tokens)
    return {
        "weights": weight_bytes(model),
        **({"draft": weight_bytes(drafts[0])} if drafts else {}),
        "KV": 0,
        **({"states": num_blocks * block_bytes(model.mixers)} if capacity.num_states else {}),
        # Pages, logits, and the penalties' token counts.
        "tables": 4 * len(capacity.windows) * capacity.num_slots * cdiv(context, capacity.page_size)
        + 2 * logits,
        "activations": per_token * capacity.max_step_tokens + gathered + logprobs,
        "graphs": graphs if graph_rows else 0,
        "workspaces": scratch + workspace + (_WORKSPACE_BYTES if on_gpu else 0),
    }
