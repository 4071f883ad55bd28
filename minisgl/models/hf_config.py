"""The parts of a config.json that families spell alike."""

from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import Count, Positive, RopeScaling, YarnScaling

HFConfig = dict[str, Any]
Fields = dict[str, Any]  # of a ModelSpec

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def common_fields(config: HFConfig) -> Fields:
    require_usual(config, is_causal=True)
    heads, layers = count_of(config, "num_attention_heads"), count_of(config, "num_hidden_layers")
    hidden, positions = count_of(config, "hidden_size"), count_of(config, "max_position_embeddings")
    theta, scaling = _rope(config)
    if isinstance(scaling, YarnScaling):
        # Model cards say to add YaRN to the config, and leave max_position_embeddings as it was.
        positions = max(positions, int(scaling.original_max_position_embeddings * scaling.factor))
    if chunked := config.get("dual_chunk_attention_config"):
        # We attend plainly, which serves such a model only as far as it was trained.
        positions = min(positions, count_of(chunked, "original_max_position_embeddings"))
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
        "norm_eps": number_of(config, "rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "tied_embeddings": switch_of(config, "tie_word_embeddings"),
        "stored_dtype": config.get("dtype") or config.get("torch_dtype"),
        "windows": [None] * layers,
        "quantisation": _quantisation(config),
    }


def count_of(config: HFConfig, key: str, default: int | None = None) -> int:
    return int(_value_of(config, key, default, Count, "a positive integer"))


def number_of(config: HFConfig, key: str, default: float) -> float:
    return float(_value_of(config, key, default, Positive, "a positive number"))


def switch_of(config: HFConfig, key: str, default: bool = False) -> bool:
    return bool(_value_of(config, key, default, bool, "true or false"))


def layer_kinds(config: HFConfig, key: str, *known: str) -> list[str] | None:
    """A list, or a string of letters, with an entry for each layer."""
    if not (kinds := config.get(key)):
        return None
    if unknown := [kind for kind in kinds if kind not in known]:
        raise StartupError(f"config.json: {key} has {unknown[0]!r}; minisgl knows {', '.join(known)}")
    if len(kinds) < (layers := count_of(config, "num_hidden_layers")):
        raise StartupError(f"config.json: {key} has {len(kinds)} entries for {layers} layers")
    return list(kinds[:layers])


def rotary_share(config: HFConfig) -> float:
    """Of a head's dimensions."""
    return number_of(config | _rope_settings(config), "partial_rotary_factor", 1)


def require_usual(config: HFConfig, **usual: Any) -> None:
    """For keys whose other values would describe a network that we don't build."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise StartupError(f"config.json: {key} {config[key]!r} is not supported in this family")


def windows_of(config: HFConfig, first_layer: int) -> list[int | None]:
    window = None if config["sliding_window"] is None else count_of(config, "sliding_window")
    if kinds := layer_kinds(config, "layer_types", "full_attention", "sliding_attention"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [
        window if layer >= first_layer else None for layer in range(count_of(config, "num_hidden_layers"))
    ]


def _value_of(config: HFConfig, key: str, default: Any, kind: Any, described: str) -> Any:
    """Null means absent. Without a default, the key is required."""
    if config.get(key) is None and default is not None:
        return default
    try:
        return msgspec.convert(config[key], kind, strict=False)
    except msgspec.ValidationError:
        raise StartupError(f"config.json: {key} must be {described}; got {config[key]!r}") from None


def _rope_settings(config: HFConfig) -> dict[str, Any]:
    """transformers 5 nests all in `rope_parameters`. Model cards say to add `rope_scaling` beside it."""
    settings: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        given = {key: value for key, value in (config.get(name) or {}).items() if value is not None}
        if any(isinstance(value, dict) for value in given.values()):
            raise StartupError(f"config.json: {name} for each kind of layer is not supported")
        if "type" in given:
            given.setdefault("rope_type", given["type"])
        elif "factor" in given and "rope_type" not in given:
            raise StartupError(f"config.json: {name} has a factor, but no rope_type")
        settings |= given
    return settings


def _rope(config: HFConfig) -> tuple[float, RopeScaling | None]:
    rope = _rope_settings(config)
    theta, kind = number_of(config | rope, "rope_theta", 10000), rope.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise StartupError(f"config.json: unknown rope type {kind!r}; minisgl knows {', '.join(_ROPE_TYPES)}")
    if kind == "default":
        return theta, None
    positions, original = count_of(config, "max_position_embeddings"), "original_max_position_embeddings"
    rope[original] = count_of(config, original, count_of(rope, original, positions))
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
