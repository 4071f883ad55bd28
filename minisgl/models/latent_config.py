"""Reads the multi-head latent attention of DeepSeek's design, which Kimi and GLM share."""

import math

from msgspec.structs import replace

from minisgl.core import StartupError
from minisgl.core.model_spec import IndexerSpec, LatentSpec, RopeSpec, YarnScaling
from minisgl.models.hf_config import (
    HFConfig,
    count_of,
    layer_kinds,
    layers_of,
    require_usual,
    rope_of,
    switch_of,
)


def latent_layers(config: HFConfig) -> list[LatentSpec]:
    """Each layer's attention, to all earlier tokens."""
    require_usual(config, attention_bias=False)
    rotary_size = count_of(config, "qk_rope_head_dim")
    head_dim = count_of(config, "qk_nope_head_dim") + rotary_size
    rope = rope_of(config, head_dim, rotary_size, adjacent=switch_of(config, "rope_interleave", True))
    spec = LatentSpec(
        num_heads=count_of(config, "num_attention_heads"),
        head_dim=head_dim,
        value_dim=count_of(config, "v_head_dim"),
        kv_rank=count_of(config, "kv_lora_rank"),
        query_rank=None if config["q_lora_rank"] is None else count_of(config, "q_lora_rank"),
        scale=head_dim**-0.5 * _sharpening(rope),
        rope=rope,
    )
    return [spec] * len(layers_of(config))


def sparse_latent_layers(config: HFConfig, indexer_heads: int, adjacent: bool) -> list[LatentSpec]:
    """The same, to the keys that an indexer chooses. `indexer_heads` is the family's default."""
    require_usual(config, rope_interleave=True, indexer_rope_interleave=adjacent)
    count_of(config, "q_lora_rank")  # an indexer reads the queries' latent, so there must be one
    heads, size = count_of(config, "index_n_heads", indexer_heads), count_of(config, "index_head_dim", 128)
    indexer, top_k = IndexerSpec(heads, size, adjacent), count_of(config, "index_topk", 2048)
    return [
        replace(layer, top_k=top_k, indexer=indexer if has_indexer else None)
        for layer, has_indexer in zip(latent_layers(config), _has_indexer(config), strict=True)
    ]


def _sharpening(rope: RopeSpec) -> float:
    """YaRN's factor on whole scores. The rope's own factor reaches only the dimensions that rotate."""
    if rope.scaling is None:
        return 1
    if not isinstance(rope.scaling, YarnScaling):
        raise StartupError("config.json: rope_scaling must be yarn, or absent, in this family")
    return (1 + 0.1 * (rope.scaling.mscale_all_dim or 0) * math.log(max(rope.scaling.factor, 1))) ** 2


def _has_indexer(config: HFConfig) -> list[bool]:
    """Whether each layer chooses its own keys. Configs give a list, a string of letters, or a period."""
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    period, offset = count_of(config, "index_topk_freq", 1), config.get("index_skip_topk_offset", 2)
    kinds = layer_kinds(config, key, "full", "shared", "F", "S")
    kinds = kinds or ["S" if max(layer - offset + 1, 0) % period else "F" for layer in layers_of(config)]
    if kinds[0] not in ("F", "full"):
        raise StartupError("config.json: the first layer must have an indexer of its own")
    return [kind in ("F", "full") for kind in kinds]
