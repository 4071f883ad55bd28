"""The least time that a workload could take on an H100 or an H200."""

import math
from typing import NamedTuple

from benchmarks.shapes import Experts, Shape
from benchmarks.workloads import Workload


class Card(NamedTuple):
    """Both are measured: by a device-to-device copy, and by a large bfloat16 GEMM."""

    bytes_per_second: float
    flops_per_second: float


H100, H200 = Card(3.0e12, 800e12), Card(4.3e12, 790e12)
_VALUE_BYTES = 2
_STATE_BYTES = 4


class _Attention(NamedTuple):
    """The attention layers of one kind."""

    layers: int
    query_width: int
    kv_width: int
    window: float = math.inf
    query_projections: int = 2  # the queries' and the output's
    kv_projections: int = 2


def card_here() -> Card:
    """This machine's GPU if that is an H200, and else an H100."""
    import torch

    return H200 if torch.cuda.is_available() and "H200" in torch.cuda.get_device_name() else H100


def least_seconds(shape: Shape, workload: Workload, card: Card = H100) -> float:
    """One step for all prompts, then one for each further token. A shared prefix counts once a step."""
    shared, requests, kinds = workload.shared_prefix, workload.requests, _attention_kinds(shape)

    def distinct_tokens(lengths: list[int], window: float = math.inf) -> float:
        seen_of_prefix = max(0, shared - max(0, min(lengths) - window))
        return seen_of_prefix + sum(min(length - shared, window) for length in lengths)

    def causal_pairs(length: int, window: float) -> float:
        return (length**2 - max(0, length - window) ** 2) / 2

    prompts = [request.prompt for request in requests]
    tokens, repeats = distinct_tokens(prompts), len(prompts) - 1
    pairs = [
        sum(causal_pairs(length, kind.window) for length in prompts)
        - repeats * causal_pairs(shared, kind.window)
        for kind in kinds
    ]
    seconds = _step_seconds(shape, card, tokens, len(prompts), [tokens] * len(kinds), pairs)
    for made in range(1, max(request.output for request in requests)):
        lengths = [request.prompt + made for request in requests if made < request.output]
        kv_tokens = [distinct_tokens(lengths, kind.window) for kind in kinds]
        pairs = [sum(min(length, kind.window) for length in lengths) for kind in kinds]
        seconds += _step_seconds(shape, card, len(lengths), len(lengths), kv_tokens, pairs)
    return seconds


def _attention_kinds(shape: Shape) -> list[_Attention]:
    usual = _Attention(shape.layers, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim)
    if delta := shape.gated_delta:  # the output has a gate
        return [usual._replace(layers=shape.layers // delta.period, query_projections=3)]
    if not (sliding := shape.sliding):
        return [usual]
    full = usual._replace(layers=shape.layers // sliding.period)
    if own := shape.full_heads:
        widths = shape.heads * own.head_dim, own.kv_heads * own.head_dim
        full = _Attention(full.layers, *widths, kv_projections=1)
    return [full, usual._replace(layers=shape.layers - full.layers, window=sliding.window)]


def _step_seconds(
    shape: Shape, card: Card, tokens: float, rows: int, kv_tokens: list[float], pairs: list[float]
) -> float:
    """The longer of moving the step's bytes and doing its arithmetic.

    For each kind of attention, it is given the tokens whose KV moves, and the pairs of a query and a key.
    """
    experts = shape.experts or Experts(count=1, per_token=1, mlp_size=shape.mlp_size)
    dense, states = shape.layers * 3 * shape.hidden_size * experts.shared_mlp_size, 0
    kv = attended = 0.0
    for kind, kind_tokens, kind_pairs in zip(_attention_kinds(shape), kv_tokens, pairs, strict=True):
        width = kind.query_projections * kind.query_width + kind.kv_projections * kind.kv_width
        dense += kind.layers * shape.hidden_size * width
        kv += kind.layers * 2 * kind.kv_width * kind_tokens
        attended += kind.layers * 2 * kind.query_width * kind_pairs
    if delta := shape.gated_delta:
        delta_layers = shape.layers - shape.layers // delta.period
        # Queries and keys; values, their gate and the output.
        heads = 2 * delta.key_heads + 3 * delta.value_heads
        dense += delta_layers * shape.hidden_size * heads * delta.head_dim
        states = delta_layers * delta.value_heads * delta.head_dim**2
    one_expert = shape.layers * 3 * shape.hidden_size * experts.mlp_size
    head = shape.hidden_size * shape.vocab_size
    shrink, rate = (8 * _VALUE_BYTES / shape.format.bits, shape.format.rate) if shape.format else (1, 1)
    dense_shrink, dense_rate = (1, 1) if shape.format and shape.format.experts_only else (shrink, rate)

    idle_share = (1 - experts.per_token / experts.count) ** tokens  # of experts, if tokens pick at random
    weights = dense / dense_shrink + experts.count * (1 - idle_share) * one_expert / shrink + head
    # A state is read and written once a step. A token predicts from it, updates it and reads it out.
    moved = _VALUE_BYTES * (weights + kv) + _STATE_BYTES * 2 * rows * states
    products = tokens * (dense / dense_rate + experts.per_token * one_expert / rate + 3 * states)
    products += rows * head + attended
    return max(moved / card.bytes_per_second, 2 * products / card.flops_per_second)
