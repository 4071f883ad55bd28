import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.float_order_triton import as_ordered_ints
from minisgl_kernels.pdl_triton import wait_for_inputs

_INF = tl.constexpr(float("inf"))
_LARGE = tl.constexpr(1e30)
_TAKEN = tl.constexpr(1 - 2**31)  # below the rank of any number


@triton.jit
def _in_kept_group(
    scores: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr
) -> tl.tensor:
    """Whether each expert's group is among the best, by the sum of its two best scores."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    members = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    real = (groups < GROUPS)[:, None] & (members < SIZE)
    experts = tl.where(real, groups[:, None] * SIZE + members, 0)
    grouped = tl.where(real, tl.reshape(tl.gather(scores, tl.ravel(experts), 0), experts.shape), -_INF)
    best, at = tl.max(grouped, 1, return_indices=True)
    sums = best + tl.max(tl.where(members == at[:, None], -_INF, grouped), 1)
    ours, theirs = sums[:, None], sums[None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    group_of = tl.minimum(tl.arange(0, scores.shape[0]) // SIZE, GROUPS - 1)
    return tl.gather(tl.sum(ahead.to(tl.int32), 1), group_of, 0) < KEPT_GROUPS


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARED: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    expert_scales: tl.tensor,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    places = tl.arange(0, triton.next_power_of_2(PER_TOKEN))
    if expert_scales is not None:
        factors = tl.load(expert_scales + experts, experts < EXPERTS, other=0.0).to(tl.float32)
    wait_for_inputs()
    scores = tl.load(logits + token * WIDTH + experts, experts < EXPERTS).to(tl.float32)
    if SHARED:
        gate = tl.load(logits + token * WIDTH + EXPERTS).to(tl.float32)
    # A row of padding may hold NaN, and must still choose experts that exist and differ.
    scores = tl.where(experts < EXPERTS, tl.where(tl.abs(scores) < _LARGE, scores, -_LARGE), -_INF)
    if bias is None:
        shares = tl.exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
    else:
        shares = tl.sigmoid(scores)
        scores = shares + tl.load(bias + experts, experts < EXPERTS, other=-_INF)
    if KEPT_GROUPS < GROUPS:
        eligible = _in_kept_group(shares if bias is None else scores, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)
        scores = tl.where(eligible, scores, -_INF)
    # A warp finds the best of integers in one instruction, and of floats in five rounds.
    chosen, ranks = tl.zeros(places.shape, tl.int32), as_ordered_ints(scores)
    for place in tl.static_range(PER_TOKEN):
        expert = tl.min(tl.where(ranks == tl.max(ranks), experts, EXPERTS))
        chosen = tl.where(places == place, expert, chosen)
        ranks = tl.where(experts == expert, _TAKEN, ranks)
    kept = tl.where(places < PER_TOKEN, tl.gather(shares, chosen, 0), 0.0)
    first = token * (PER_TOKEN + 1 if SHARED else PER_TOKEN)
    at = first + places
    if SHARED:
        tl.store(choices + first + PER_TOKEN, EXPERTS)
        tl.store(weights + first + PER_TOKEN, tl.sigmoid(gate))
    tl.store(choices + at, chosen, places < PER_TOKEN)
    weights += at
    kept = (kept / (tl.sum(kept) + 1e-20) if RENORMALISE else kept) * SCALE
    if expert_scales is not None:
        kept *= tl.gather(factors, chosen, 0)
    tl.store(weights, kept, places < PER_TOKEN)


def route(
    logits: Tensor,
    per_token: int,
    renormalise: bool,
    bias: Tensor | None = None,
    scale: float = 1.0,
    shared: int | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, width = logits.shape
    choices = logits.new_empty(tokens, per_token + (shared is not None), dtype=torch.int32)
    weights = torch.empty_like(choices, dtype=torch.float32)
    _route[(tokens,)](
        *(logits, bias, choices, weights, width, shared or width, shared is not None),
        *(per_token, renormalise, scale, groups, kept_groups, expert_scales),
        num_warps=1,
        launch_pdl=card_of(logits.device).supports_pdl,
    )
    return choices, weights
