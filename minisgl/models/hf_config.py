"""The parts of a config.json that families spell alike."""

from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import RopeScaling, YarnScaling

HFConfig = dict[str, Any]
Fields = dict[str, Any]  # of a ModelSpec

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def common_fields(config: HFConfig) -> Fields:
    heads, layers = count_of(config, "num_attention_heads"), count_of(config, "num_hidden_layers")
    hidden, positions = count_of(config, "hidden_size"), count_of(config, "max_position_embeddings")
    theta, scaling = _rope(config)
    if isinstance(scaling, YarnScaling):
        # Model cards say to add YaRN to the config, and leave max_position_embeddings as it was.
        positions = max(positions, int(scaling.original_max_position_embeddings * scaling.factor))
    return {
        "vocab_size": count_of(config, "vocab_size"),
        "hidden_size": hidden,
        "mlp_size": count_of(config, "intermediate_size"),
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": count_of(config, "num_key_value_heads", heads),
        "head_dim": (head_dim := count_of(config, "head_dim", hidden // heads)),
        "rotary_size": head_dim,
        "max_positions": positions,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "stored_dtype": config.get("dtype") or config.get("torch_dtype"),
        "windows": [None] * layers,
        "quantisation": _quantisation(config),
    }


def count_of(config: HFConfig, key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key) or default
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise StartupError(f"config.json: {key} must be a positive integer; got {value!r}")
    return int(value)


def require_usual(config: HFConfig, **usual: Any) -> None:
    """For keys whose other values would describe a network that we don't build."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise StartupError(f"config.json: {key} {config[key]!r} is not supported in this family")


def windows_of(config: HFConfig, window: int | None, first_layer: int) -> list[int | None]:
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [
        window if layer >= first_layer else None for layer in range(count_of(config, "num_hidden_layers"))
    ]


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


def _quantisation(config: HFConfig) -> Fields | None:
    if not (given := config.get("quantization_config")):
        return None
    method, block = given.get("quant_method"), given.get("weight_block_size")
    if method != "w4afp8" and (method != "fp8" or not block):
        found = "fp8 without weight_block_size" if method == "fp8" else repr(method)
        raise StartupError(
            f"config.json: quantization_config has quant_method {found}; only block fp8 and w4afp8 load"
        )
    return {"method": method} | ({"block": block} if block else {})
