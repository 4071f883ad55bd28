"""From a Hugging Face config.json to a `ModelSpec`. The only place that knows a family's name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import Fields, HFConfig, common_fields, count_of, require_usual, windows_of


def _llama(config: HFConfig) -> Fields:
    bias = bool(config.get("attention_bias"))
    return common_fields({"max_position_embeddings": 2048} | config) | {
        "qkv_bias": bias,
        "output_bias": bias,
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _mistral(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    return common_fields(config) | {"windows": windows_of(config, config["sliding_window"], first_layer=0)}


def _qwen2(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28} | config
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return common_fields(config) | {
        "qkv_bias": True,
        "windows": windows_of(config, window, config["max_window_layers"]),
    }


def _qwen3(config: HFConfig) -> Fields:
    bias = bool(config.get("attention_bias"))
    return _qwen2({"head_dim": 128} | config) | {"qkv_bias": bias, "output_bias": bias, "qk_norm": "head"}


def _qwen3_moe(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096} | config
    # transformers 5 saves the count under another name.
    count = count_of(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    step, dense = count_of(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = range(step - 1, count_of(config, "num_hidden_layers"), step)
    return _qwen3({"head_dim": None} | config | {"max_window_layers": 0}) | {
        "experts": {
            "count": count,
            "per_token": count_of(config, "num_experts_per_tok", 8),
            "mlp_size": count_of(config, "moe_intermediate_size"),
            "renormalise": bool(config.get("norm_topk_prob")),
            "layers": [layer for layer in layers if layer not in dense],
        }
    }


def _minimax_m2(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 196608, "rope_theta": 5e6, "head_dim": 128} | config
    require_usual(
        config, use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", sliding_window=None
    )
    fields = common_fields(config)
    # Published configs give the size, and transformers saves a share.
    share = (config.get("rope_parameters") or {}).get("partial_rotary_factor") or config.get(
        "partial_rotary_factor"
    )
    rotary_size = (
        int(share * fields["head_dim"]) if share else count_of(config, "rotary_dim", fields["head_dim"])
    )
    return fields | {
        "rotary_size": rotary_size,
        "qk_norm": "projection",
        "experts": {
            "count": count_of(config, "num_local_experts"),
            "per_token": count_of(config, "num_experts_per_tok", 8),
            "mlp_size": fields["mlp_size"],
            "renormalise": True,
            "sigmoid": True,
            "layers": list(range(fields["num_layers"])),
        },
        "renames": [
            ("mlp.gate.e_score", "mlp.e_score"),
            (".mlp.", ".block_sparse_moe."),
            *zip(("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), strict=True),
        ],
    }


def _glm_moe_dsa(config: HFConfig) -> Fields:
    rotary_size, layers = count_of(config, "qk_rope_head_dim"), range(count_of(config, "num_hidden_layers"))
    fields = common_fields({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5} | config)
    require_usual(config, attention_bias=False, n_group=1, scoring_func="sigmoid")
    require_usual(config, rope_interleave=True, indexer_rope_interleave=True)
    if fields["rope_scaling"]:
        raise StartupError("config.json: this family is not supported with rope scaling")
    dense = config.get("first_k_dense_replace", 3)
    mlp_kinds = config.get("mlp_layer_types") or ["dense" if layer < dense else "sparse" for layer in layers]
    period, offset = count_of(config, "index_topk_freq", 1), config.get("index_skip_topk_offset", 2)
    indexers = config.get("indexer_types") or config.get("index_topk_pattern")
    indexers = indexers or ["S" if max(layer - offset + 1, 0) % period else "F" for layer in layers]
    if min(len(mlp_kinds), len(indexers)) < len(layers) or indexers[0] not in ("F", "full"):
        raise StartupError(
            "config.json: mlp_layer_types and indexer_types must cover all layers, and start with an indexer"
        )
    mlp_size = count_of(config, "moe_intermediate_size")
    return fields | {
        "num_kv_heads": 1,  # the latent, of which each rank has a copy
        "head_dim": count_of(config, "qk_nope_head_dim") + rotary_size,
        "rotary_size": rotary_size,
        "latent": {
            "rank": count_of(config, "kv_lora_rank"),
            "query_rank": count_of(config, "q_lora_rank"),
            "value_size": count_of(config, "v_head_dim"),
            "index_heads": count_of(config, "index_n_heads", 32),
            "index_size": count_of(config, "index_head_dim", 128),
            "index_top": count_of(config, "index_topk", 2048),
            "indexer_layers": [layer for layer in layers if indexers[layer] in ("F", "full")],
        },
        "experts": {
            "count": count_of(config, "n_routed_experts"),
            "per_token": count_of(config, "num_experts_per_tok", 8),
            "mlp_size": mlp_size,
            "renormalise": bool(config.get("norm_topk_prob", True)),
            "sigmoid": True,
            "scale": config.get("routed_scaling_factor", 2.5),
            "shared_size": mlp_size * config.get("n_shared_experts", 1),
            "layers": [layer for layer in layers if mlp_kinds[layer] == "sparse"],
        },
    }


FAMILIES: Mapping[str, Callable[[HFConfig], Fields]] = MappingProxyType(
    {
        "LlamaForCausalLM": _llama,
        "MistralForCausalLM": _mistral,
        "Qwen2ForCausalLM": _qwen2,
        "Qwen3ForCausalLM": _qwen3,
        "Qwen3MoeForCausalLM": _qwen3_moe,
        "MiniMaxM2ForCausalLM": _minimax_m2,
        "GlmMoeDsaForCausalLM": _glm_moe_dsa,
    }
)


def model_spec(config: HFConfig) -> ModelSpec:
    named = config.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    family = next((family for name, family in FAMILIES.items() if name in named), None)
    if family is None:
        raise StartupError(f"config.json: unknown architecture {named}; minisgl runs {', '.join(FAMILIES)}")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"config.json: hidden_act {config['hidden_act']!r} is not supported; only silu is")
    try:
        spec = msgspec.convert(family(config), ModelSpec, strict=False)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"config.json has a bad value: {error}") from None
    if spec.num_heads % spec.num_kv_heads or spec.head_dim % 2 or len(spec.windows) != spec.num_layers:
        raise StartupError(
            "config.json: num_key_value_heads must divide num_attention_heads, head_dim must be even, "
            "and layer_types must have num_hidden_layers entries"
        )
    if spec.rotary_size % 2 or not 0 < spec.rotary_size <= spec.head_dim:
        raise StartupError(
            f"config.json: {spec.rotary_size} of a head's {spec.head_dim} dimensions can't rotate"
        )
    if (experts := spec.experts) and experts.per_token > experts.count:
        raise StartupError(
            f"config.json: num_experts_per_tok is {experts.per_token}, but there are {experts.count} experts"
        )
    return spec
