"""GLM-4.5, 4.6 and 4.7: grouped-query attention with partial rope, and routed experts beside a shared one."""

from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    head_dim_of,
    model_of,
    rotary_fraction,
    switch_of,
)
from minisgl.models.routed_config import mtp_layers, routed_mlps

_DEFAULTS = {
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
}


def glm4_moe(config: HFConfig) -> ModelSpec:
    config = _DEFAULTS | config
    mixers = attention_layers(
        config,
        rotary_size=int(rotary_fraction(config) * head_dim_of(config)),
        qkv_bias=switch_of(config, "attention_bias"),
        qk_norm="head" if switch_of(config, "use_qk_norm") else None,
    )
    return model_of(config, mixers, routed_mlps(config), skipped_modules=mtp_layers(config))
