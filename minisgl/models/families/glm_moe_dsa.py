"""GLM-5.2: sparse latent attention, and routed experts beside a shared one."""

from minisgl.core import StartupError
from minisgl.core.model_spec import IndexerSpec, LatentSpec, ModelSpec
from minisgl.models.hf_config import (
    HFConfig,
    count_of,
    layer_kinds,
    layers_of,
    model_of,
    require_usual,
    rope_of,
)
from minisgl.models.routed_config import routed_mlps


def glm_moe_dsa(config: HFConfig) -> ModelSpec:
    config = {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5} | config
    require_usual(config, attention_bias=False)
    require_usual(config, rope_interleave=True, indexer_rope_interleave=True)
    return model_of(config, _mixers(config), routed_mlps(config))


def _mixers(config: HFConfig) -> list[LatentSpec]:
    rotary_size = count_of(config, "qk_rope_head_dim")
    head_dim = count_of(config, "qk_nope_head_dim") + rotary_size
    rope = rope_of(config, head_dim, rotary_size, adjacent=True)
    if rope.scaling:
        raise StartupError("config.json: this family is not supported with rope scaling")
    indexer = IndexerSpec(count_of(config, "index_n_heads", 32), count_of(config, "index_head_dim", 128))
    return [
        LatentSpec(
            num_heads=count_of(config, "num_attention_heads"),
            head_dim=head_dim,
            value_dim=count_of(config, "v_head_dim"),
            kv_rank=count_of(config, "kv_lora_rank"),
            query_rank=count_of(config, "q_lora_rank"),
            scale=head_dim**-0.5,
            rope=rope,
            top_k=count_of(config, "index_topk", 2048),
            indexer=indexer if has_indexer else None,
        )
        for has_indexer in _has_indexer(config)
    ]


def _has_indexer(config: HFConfig) -> list[bool]:
    """Whether each layer chooses its own keys. Configs give a list, a string of letters, or a period."""
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    period, offset = count_of(config, "index_topk_freq", 1), config.get("index_skip_topk_offset", 2)
    kinds = layer_kinds(config, key, "full", "shared", "F", "S")
    kinds = kinds or ["S" if max(layer - offset + 1, 0) % period else "F" for layer in layers_of(config)]
    if kinds[0] not in ("F", "full"):
        raise StartupError("config.json: the first layer must have an indexer of its own")
    return [kind in ("F", "full") for kind in kinds]
