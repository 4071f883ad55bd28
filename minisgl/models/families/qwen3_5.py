"""Qwen3.5, 3.6 and 3.8, and Qwen3-Next: most layers use the gated delta rule, and the rest attend."""

from collections.abc import Sequence

from minisgl.core import StartupError
from minisgl.core.model_spec import DenseMLP, Experts, GatedDeltaSpec, MixerSpec, ModelSpec
from minisgl.models.families.qwen3_moe import qwen_mlps
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    count_of,
    dense_mlps,
    head_dim_of,
    layer_kinds,
    layers_of,
    model_of,
    require_one_of,
    require_usual,
    rotary_fraction,
    switch_of,
)
from minisgl_kernels.recurrent.sizes import HEAD_SIZES

_FULL, _LINEAR = "full_attention", "linear_attention"
_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}


def qwen3_5(config: HFConfig) -> ModelSpec:
    return _hybrid({"num_key_value_heads": 4} | config, dense_mlps(config))


def qwen3_5_moe(config: HFConfig) -> ModelSpec:
    require_usual(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    return _hybrid({"num_key_value_heads": 2} | config, _experts(config))


def qwen3_next(config: HFConfig) -> ModelSpec:
    config = {"num_key_value_heads": 2, "num_experts_per_tok": 10} | config
    return _hybrid(config, _experts(config), grouped=True)


def _hybrid(config: HFConfig, mlps: Sequence[DenseMLP | Experts], grouped: bool = False) -> ModelSpec:
    config = _DEFAULTS | config
    require_usual(config, attn_output_gate=True, use_sliding_window=False)
    require_one_of(config, "output_gate_type", "swish", "silu")  # of the linear layers
    require_one_of(config, "mamba_ssm_dtype", "float32", "bfloat16", "float16")  # float32 serves them all
    bias, rotary_size = (
        switch_of(config, "attention_bias"),
        int(rotary_fraction(config) * head_dim_of(config)),
    )
    # The three positions of M-RoPE are equal for text, which makes it ordinary rope.
    attention = attention_layers(
        config, rotary_size=rotary_size, qkv_bias=bias, output_bias=bias, qk_norm="head", gated=True
    )
    linear = _gated_delta(config, grouped)
    mixers: list[MixerSpec] = [
        full if kind == _FULL else linear for full, kind in zip(attention, _kinds(config), strict=True)
    ]
    return model_of(config, mixers, mlps, norm_offset=1.0, skipped_modules=("visual", "mtp"))


def _kinds(config: HFConfig) -> list[str]:
    period = count_of(config, "full_attention_interval", 4)
    kinds = layer_kinds(config, "layer_types", _FULL, _LINEAR)
    kinds = kinds or [_LINEAR if (layer + 1) % period else _FULL for layer in layers_of(config)]
    if _FULL not in kinds:
        raise StartupError(f"config.json: layer_types has no {_FULL} layer, and minisgl needs one")
    return kinds


def _gated_delta(config: HFConfig, grouped: bool) -> GatedDeltaSpec:
    heads, key_heads = (
        count_of(config, "linear_num_value_heads", 32),
        count_of(config, "linear_num_key_heads", 16),
    )
    if heads % key_heads:
        raise StartupError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    require_one_of(config, "linear_key_head_dim", *HEAD_SIZES)
    require_one_of(config, "linear_value_head_dim", *HEAD_SIZES)
    require_usual(config, linear_conv_kernel_dim=4)
    return GatedDeltaSpec(
        num_heads=heads,
        num_key_heads=key_heads,
        key_dim=count_of(config, "linear_key_head_dim", 128),
        value_dim=count_of(config, "linear_value_head_dim", 128),
        conv_width=4,
        grouped=grouped,
    )


def _experts(config: HFConfig) -> list[DenseMLP | Experts]:
    return qwen_mlps(
        config,
        renormalise=switch_of(config, "norm_topk_prob", True),
        shared_size=count_of(config, "shared_expert_intermediate_size", 512),
        shared_gate=True,
    )
