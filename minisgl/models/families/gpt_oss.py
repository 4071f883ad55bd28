"""gpt-oss: attention sinks, a window in every second layer, and biased experts with a clamped SwiGLU."""

from types import MappingProxyType

from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    count_of,
    experts_of,
    layers_of,
    model_of,
    number_of,
    require_usual,
    switch_of,
    windows_of,
)

_DEFAULTS = MappingProxyType(
    {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rms_norm_eps": 1e-5,
    }
)
_YARN = MappingProxyType(
    {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
)


def gpt_oss(config: HFConfig) -> ModelSpec:
    config = _DEFAULTS | config
    # Published configs give the experts for a token under two names.
    per_token = count_of(config, "num_experts_per_tok", count_of(config, "experts_per_token", 4))
    require_usual(config, swiglu_alpha=1.702)
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config["rope_scaling"] = dict(_YARN)
    if not config.get("layer_types"):
        config["layer_types"] = ["sliding_attention", "full_attention"] * len(layers_of(config))
    bias = switch_of(config, "attention_bias", True)
    mixers = attention_layers(config, windows_of(config, 0), qkv_bias=bias, output_bias=bias, sinks=True)
    experts = experts_of(
        config | {"num_experts_per_tok": per_token},
        "num_experts" if "num_experts" in config else "num_local_experts",
        "intermediate_size",
        renormalise=True,  # which equals a softmax over the chosen logits
        activation="clamped_swiglu",  # although `hidden_act` says silu
        activation_limit=number_of(config, "swiglu_limit", 7),
        bias=True,
    )
    renames = ((".mlp.gate.", ".mlp.router."),)
    return model_of(config, mixers, [experts] * len(mixers), renames=renames, interleaved_experts=True)
