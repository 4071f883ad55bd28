"""The least time that a workload could take on an H100."""

from benchmarks.shapes import Experts, Shape
from benchmarks.workloads import Workload

# Both measured on an H100 80GB HBM3: a device-to-device copy, and a large bfloat16 matrix product.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = 800e12
_VALUE_BYTES = 2
_STATE_BYTES = 4


def least_seconds(shape: Shape, workload: Workload) -> float:
    """One step for all prompts, then one for each further token. A shared prefix counts once a step."""
    shared, requests = workload.shared_prefix, workload.requests

    def distinct_tokens(lengths: list[int]) -> int:
        return shared + sum(length - shared for length in lengths)

    prompts = [request.prompt for request in requests]
    tokens = distinct_tokens(prompts)
    causal_pairs = (sum(length**2 for length in prompts) - (len(prompts) - 1) * shared**2) / 2
    seconds = _step_seconds(shape, tokens=tokens, rows=len(prompts), kv_tokens=tokens, pairs=causal_pairs)
    for made in range(1, max(request.output for request in requests)):
        lengths = [request.prompt + made for request in requests if made < request.output]
        rows = len(lengths)
        seconds += _step_seconds(
            shape, tokens=rows, rows=rows, kv_tokens=distinct_tokens(lengths), pairs=sum(lengths)
        )
    return seconds


def _step_seconds(shape: Shape, *, tokens: int, rows: int, kv_tokens: int, pairs: float) -> float:
    """The longer of moving the step's bytes and doing its arithmetic. `pairs` are of a query and a key."""
    experts = shape.experts or Experts(count=1, per_token=1, mlp_size=shape.mlp_size)
    query_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    projections = 2 * shape.hidden_size * (query_width + kv_width)
    attention_layers, states = shape.layers, 0
    dense = shape.layers * 3 * shape.hidden_size * experts.shared_mlp_size
    if delta := shape.gated_delta:
        attention_layers = shape.layers // delta.period
        delta_layers = shape.layers - attention_layers
        projections += shape.hidden_size * query_width  # the output's gate
        # Queries and keys; values, their gate and the output.
        heads = 2 * delta.key_heads + 3 * delta.value_heads
        dense += delta_layers * shape.hidden_size * heads * delta.head_dim
        states = delta_layers * delta.value_heads * delta.head_dim**2
    dense += attention_layers * projections
    one_expert = shape.layers * 3 * shape.hidden_size * experts.mlp_size
    head = shape.hidden_size * shape.vocab_size
    shrink, rate = (8 * _VALUE_BYTES / shape.format.bits, shape.format.rate) if shape.format else (1, 1)

    idle_share = (1 - experts.per_token / experts.count) ** tokens  # of experts, if tokens pick at random
    weights = (dense + experts.count * (1 - idle_share) * one_expert) / shrink + head
    kv = attention_layers * 2 * kv_width * kv_tokens
    # A state is read and written once a step. A token predicts from it, updates it and reads it out.
    moved = _VALUE_BYTES * (weights + kv) + _STATE_BYTES * 2 * rows * states
    products = tokens * ((dense + experts.per_token * one_expert) / rate + 3 * states) + rows * head
    products += attention_layers * 2 * query_width * pairs
    return max(moved / BYTES_PER_SECOND, 2 * products / FLOPS_PER_SECOND)
