"""Reads the MLPs of DeepSeek V3's design, which Kimi and GLM share: a few dense layers, then experts."""

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import DenseMLP, Experts
from minisgl.models.hf_config import (
    HFConfig,
    count_of,
    dense_mlps,
    experts_of,
    layer_kinds,
    layers_of,
    number_of,
    require_usual,
    switch_of,
)


def routed_mlps(config: HFConfig) -> list[DenseMLP | Experts]:
    """Each layer's MLP. Experts are chosen by biased sigmoids, perhaps in groups, beside a shared one."""
    require_usual(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    num_shared = msgspec.convert(config.get("n_shared_experts", 1) or 0, int, strict=False)
    experts = experts_of(
        config,
        "n_routed_experts",
        "moe_intermediate_size",
        renormalise=switch_of(config, "norm_topk_prob", True),
        sigmoid=True,
        scale=number_of(config, "routed_scaling_factor", 2.5),
        shared_size=count_of(config, "moe_intermediate_size") * num_shared,
        groups=count_of(config, "n_group", 1),
        kept_groups=count_of(config, "topk_group", 1),
    )
    _check_groups(experts)
    num_dense = config.get("first_k_dense_replace", 3)
    kinds = layer_kinds(config, "mlp_layer_types", "dense", "sparse")
    kinds = kinds or ["dense" if layer < num_dense else "sparse" for layer in layers_of(config)]
    return [
        dense if kind == "dense" else experts for kind, dense in zip(kinds, dense_mlps(config), strict=True)
    ]


def mtp_layers(config: HFConfig) -> tuple[str, ...]:
    """The modules for multi-token prediction, which are stored as further layers."""
    count = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)) or 0
    return tuple(f"layers.{len(layers_of(config)) + index}" for index in range(count))


def _check_groups(experts: Experts) -> None:
    size, left_over = divmod(experts.count, experts.groups)
    if experts.groups > 1 and (left_over or size < 2):
        raise StartupError(
            f"config.json: n_group {experts.groups} must divide the {experts.count} experts into equal "
            "groups of two or more"
        )
    if experts.kept_groups > experts.groups or experts.kept_groups * size < experts.per_token:
        raise StartupError(
            f"config.json: topk_group {experts.kept_groups} must be at most n_group, {experts.groups}, and "
            f"leave num_experts_per_tok, {experts.per_token}, to choose"
        )
