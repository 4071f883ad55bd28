"""Routing: choosing a few experts for each token."""

import torch
from torch import Tensor

from minisgl_kernels.elementwise.activation import sigmoid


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
    """Choose each token's best experts (int32) and their weights (float32), both [tokens, per_token].

    The weights are a softmax. With a `bias` they are sigmoids, and the bias counts in the choice alone.
    `shared` is the index of an expert that every token gets as one more, last choice, weighted by the sigmoid
    of its logit. Only the experts before it compete, and any logits after it are padding.
    With grouped routing the experts form `groups` equal ranges, each scored by the sum of its two best. Only
    the experts of the best `kept_groups` compete. `expert_scales` [experts] multiply the final weights.
    """
    routed = logits[:, :shared].float()
    scores = routed.softmax(-1) if bias is None else sigmoid(routed)
    biased = scores if bias is None else scores + bias
    if kept_groups < groups:
        grouped = biased.unflatten(1, (groups, -1))
        order = grouped.topk(2).values.sum(-1).argsort(descending=True, stable=True)
        biased = grouped.where(order.argsort()[..., None] < kept_groups, -torch.inf).flatten(1)
    choices = biased.topk(per_token).indices
    weights = scores.gather(1, choices)
    weights = (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalise else weights) * scale
    if expert_scales is not None:
        weights = weights * expert_scales[choices]
    if shared is not None:
        choices = torch.cat([choices, choices.new_full((len(choices), 1), shared)], 1)
        weights = torch.cat([weights, sigmoid(logits[:, shared, None].float())], 1)
    return choices.int(), weights
