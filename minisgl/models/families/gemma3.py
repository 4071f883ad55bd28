"""Gemma 3: sandwich norms that multiply by 1 + weight, and five sliding layers to each full one."""

from collections.abc import Sequence
from typing import Any

from minisgl.core.model_spec import AttentionSpec, DenseMLP, Experts, ModelSpec
from minisgl.models.hf_config import (
    FULL,
    SLIDING,
    HFConfig,
    attention_layers,
    count_of,
    layer_kinds,
    layers_of,
    model_of,
    number_of,
    require_usual,
    switch_of,
    with_rope_of_kind,
)

# The published `text_config` leaves out whatever equals these.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma3(config: HFConfig) -> ModelSpec:
    config = DEFAULTS | config
    require_usual(config, use_bidirectional_attention=False)
    thetas = {
        FULL: number_of(config, "rope_theta", 1e6),
        SLIDING: number_of(config, "rope_local_base_freq", 1e4),
    }
    scale = number_of(config, "query_pre_attn_scalar", 256) ** -0.5
    mixers = [
        gemma_attention(config | {"rope_theta": thetas[kind]}, kind, scale=scale, bidirectional_images=True)
        for kind in gemma_kinds(config, count_of(config, "sliding_window_pattern", 6))
    ]
    mlps = [DenseMLP(count_of(config, "intermediate_size"), activation="gelu_tanh")] * len(mixers)
    skipped = ("vision_tower", "multi_modal_projector")
    return gemma_model(config, mixers, mlps, norm_offset=1.0, overflows_float16=True, skipped_modules=skipped)


def gemma_kinds(config: HFConfig, period: int) -> list[str]:
    usual = [SLIDING if (layer + 1) % period else FULL for layer in layers_of(config)]
    return layer_kinds(config, "layer_types", FULL, SLIDING) or usual


def gemma_attention(config: HFConfig, kind: str, **fields: Any) -> AttentionSpec:
    window = count_of(config, "sliding_window") if kind == SLIDING else None
    bias, config = switch_of(config, "attention_bias"), with_rope_of_kind(config, kind)
    return attention_layers(config, [window], qkv_bias=bias, output_bias=bias, qk_norm="head", **fields)[0]


def gemma_model(
    config: HFConfig, mixers: Sequence[AttentionSpec], mlps: Sequence[DenseMLP | Experts], **fields: Any
) -> ModelSpec:
    require_usual(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
    if config.get("final_logit_softcapping") is not None:
        fields["logit_cap"] = number_of(config, "final_logit_softcapping", 30)
    factor = count_of(config, "hidden_size") ** 0.5
    return model_of(
        config, mixers, mlps, sandwich_norms=True, embedding_factor=factor, needs_bos=True, **fields
    )
