"""From a Hugging Face config.json to a `ModelSpec`. The only place that knows a family's name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec, RopeScaling, YarnScaling

HFConfig = dict[str, Any]
Fields = dict[str, Any]  # of a ModelSpec

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _llama(config: HFConfig) -> Fields:
    bias = bool(config.get("attention_bias"))
    return _common({"max_position_embeddings": 2048} | config) | {
        "qkv_bias": bias,
        "output_bias": bias,
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _mistral(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    return _common(config) | {"windows": _windows(config, config["sliding_window"], first_layer=0)}


def _qwen2(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28} | config
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return _common(config) | {
        "qkv_bias": True,
        "windows": _windows(config, window, config["max_window_layers"]),
    }


def _qwen3(config: HFConfig) -> Fields:
    bias = bool(config.get("attention_bias"))
    return _qwen2({"head_dim": 128} | config) | {"qkv_bias": bias, "output_bias": bias, "qk_norm": True}


def _qwen3_moe(config: HFConfig) -> Fields:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096} | config
    # transformers 5 saves the count under another name.
    count = _count(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    per_token = _count(config, "num_experts_per_tok", 8)
    if per_token > count:
        raise StartupError(f"config.json: num_experts_per_tok is {per_token}, but there are {count} experts")
    step, dense = _count(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = range(step - 1, _count(config, "num_hidden_layers"), step)
    return _qwen3({"head_dim": None} | config | {"max_window_layers": 0}) | {
        "experts": {
            "count": count,
            "per_token": per_token,
            "mlp_size": _count(config, "moe_intermediate_size"),
            "renormalise": bool(config.get("norm_topk_prob")),
            "layers": [layer for layer in layers if layer not in dense],
        }
    }


FAMILIES: Mapping[str, Callable[[HFConfig], Fields]] = MappingProxyType(
    {
        "LlamaForCausalLM": _llama,
        "MistralForCausalLM": _mistral,
        "Qwen2ForCausalLM": _qwen2,
        "Qwen3ForCausalLM": _qwen3,
        "Qwen3MoeForCausalLM": _qwen3_moe,
    }
)


def model_spec(config: HFConfig) -> ModelSpec:
    named = config.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    family = next((family for name, family in FAMILIES.items() if name in named), None)
    if family is None:
        raise StartupError(f"config.json: unknown architecture {named}; minisgl runs {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise StartupError("config.json has a quantization_config; quantised checkpoints are not supported")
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
    return spec


def _common(config: HFConfig) -> Fields:
    heads, layers = _count(config, "num_attention_heads"), _count(config, "num_hidden_layers")
    hidden, positions = _count(config, "hidden_size"), _count(config, "max_position_embeddings")
    theta, scaling = _rope(config)
    if isinstance(scaling, YarnScaling):
        # Model cards say to add YaRN to the config, and leave max_position_embeddings as it was.
        positions = max(positions, int(scaling.original_max_position_embeddings * scaling.factor))
    return {
        "vocab_size": _count(config, "vocab_size"),
        "hidden_size": hidden,
        "mlp_size": _count(config, "intermediate_size"),
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": _count(config, "num_key_value_heads", heads),
        "head_dim": _count(config, "head_dim", hidden // heads),
        "max_positions": positions,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "stored_dtype": config.get("dtype") or config.get("torch_dtype"),
        "windows": [None] * layers,
    }


def _count(config: HFConfig, key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key) or default
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise StartupError(f"config.json: {key} must be a positive integer; got {value!r}")
    return int(value)


def _windows(config: HFConfig, window: int | None, first_layer: int) -> list[int | None]:
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if layer >= first_layer else None for layer in range(_count(config, "num_hidden_layers"))]


def _rope(config: HFConfig) -> tuple[float, RopeScaling | None]:
    """transformers 5 nests everything in `rope_parameters`; older configs spread it over two keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in _ROPE_TYPES:
        raise StartupError(f"config.json: unknown rope type {kind!r}; minisgl knows {', '.join(_ROPE_TYPES)}")
    if kind == "default":
        return theta, None
    positions, original = config["max_position_embeddings"], "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original, positions)
    if kind == "yarn":
        rope.setdefault("factor", positions / rope[original])
    return theta, msgspec.convert(rope, RopeScaling, strict=False)
