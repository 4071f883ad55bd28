"""Qwen3's attention, with a mixture of experts in some or all layers."""

from typing import Any

from minisgl.core.model_spec import DenseMLP, Experts, ModelSpec
from minisgl.models.families.qwen3 import qwen3_attention
from minisgl.models.hf_config import HFConfig, count_of, experts_of, layers_of, model_of, switch_of


def qwen3_moe(config: HFConfig) -> ModelSpec:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 4} | config | {"max_window_layers": 0}
    mlps = qwen_mlps(config, renormalise=switch_of(config, "norm_topk_prob"))
    return model_of(config, qwen3_attention(config), mlps)


def qwen_mlps(config: HFConfig, **fields: Any) -> list[DenseMLP | Experts]:
    """Each layer's experts, or its dense MLP. `fields` are those of `Experts` that families differ in."""
    # transformers 5 saves the count under another name.
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = experts_of(config, count_key, "moe_intermediate_size", **fields)
    step, dense_only = count_of(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    return [
        DenseMLP(count_of(config, "intermediate_size"))
        if (layer + 1) % step or layer in dense_only
        else experts
        for layer in layers_of(config)
    ]
