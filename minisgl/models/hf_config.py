"""Reads the parts of a config.json that families spell alike, and refuses bad values by their key."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import (
    AttentionSpec,
    Count,
    DenseMLP,
    Experts,
    LayerSpec,
    MixerSpec,
    ModelSpec,
    Positive,
    ProportionalScaling,
    RopeScaling,
    RopeSpec,
    YarnScaling,
)

HFConfig = dict[str, Any]
Fields = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_Size = Annotated[int, msgspec.Meta(ge=0)]


def model_of(
    config: HFConfig,
    mixers: Sequence[MixerSpec],
    mlps: Sequence[DenseMLP | Experts],
    norm_offset: float = 0.0,
    **fields: Any,
) -> ModelSpec:
    """Builds the spec of a model from each layer's mixer and MLP. `fields` are those of `ModelSpec`."""
    require_usual(config, is_causal=True, per_layer_config={})
    is_gelu = any(mlp.activation == "gelu_tanh" for mlp in mlps)
    require_one_of(config, "hidden_act", *(["gelu_pytorch_tanh"] if is_gelu else ["silu", "swish"]))
    eps, positions = number_of(config, "rms_norm_eps", 1e-6), count_of(config, "max_position_embeddings")
    for scaling in {mixer.rope.scaling for mixer in mixers if mixer.rope}:
        if isinstance(scaling, YarnScaling):
            # Model cards say to add YaRN to the config, and leave max_position_embeddings as it was.
            positions = max(positions, int(scaling.original_max_position_embeddings * scaling.factor))
    if chunked := config.get("dual_chunk_attention_config"):
        # We attend plainly, which serves such a model only as far as it was trained.
        positions = min(positions, count_of(chunked, "original_max_position_embeddings"))
    return ModelSpec(
        vocab_size=count_of(config, "vocab_size"),
        hidden_size=count_of(config, "hidden_size"),
        layers=tuple(
            LayerSpec(mixer, mlp, eps, norm_offset) for mixer, mlp in zip(mixers, mlps, strict=True)
        ),
        norm_eps=eps,
        norm_offset=norm_offset,
        max_positions=positions,
        tied_embeddings=switch_of(config, "tie_word_embeddings"),
        stored_dtype=msgspec.convert(config.get("dtype") or config.get("torch_dtype"), str | None),
        **fields,
    )


def layers_of(config: HFConfig) -> range:
    return range(count_of(config, "num_hidden_layers"))


def head_dim_of(config: HFConfig) -> int:
    usual = count_of(config, "hidden_size") // count_of(config, "num_attention_heads")
    return count_of(config, "head_dim", usual)


def attention_layers(
    config: HFConfig,
    windows: Sequence[int | None] | None = None,
    rotary_size: int | None = None,
    **fields: Any,
) -> list[AttentionSpec]:
    """Each layer's grouped-query attention. `fields` are those of `AttentionSpec` that families differ in."""
    heads = count_of(config, "num_attention_heads")
    kv_heads = count_of(config, "num_key_value_heads", heads)
    head_dim = head_dim_of(config)
    if heads % kv_heads or head_dim % 2:
        raise StartupError(
            "config.json: num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        )
    rope = rope_of(config, head_dim, head_dim if rotary_size is None else rotary_size)
    fields.setdefault("scale", head_dim**-0.5)
    return [
        AttentionSpec(
            num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, rope=rope, window=window, **fields
        )
        for window in windows or [None for _ in layers_of(config)]
    ]


def dense_mlps(config: HFConfig, bias: bool = False) -> list[DenseMLP]:
    """The same MLP for each layer."""
    return [DenseMLP(count_of(config, "intermediate_size"), bias)] * len(layers_of(config))


def experts_of(
    config: HFConfig, count_key: str, size_key: str, chosen_key: str = "num_experts_per_tok", **fields: Any
) -> Experts:
    """A mixture of experts. `fields` are those of `Experts` that families differ in."""
    count, per_token = count_of(config, count_key), count_of(config, chosen_key, 8)
    if per_token > count:
        raise StartupError(f"config.json: {chosen_key} is {per_token}, but there are {count} experts")
    return Experts(count, per_token, count_of(config, size_key), **fields)


def rope_of(config: HFConfig, head_dim: int, size: int, adjacent: bool = False) -> RopeSpec:
    """The rotary embedding of `size` of a head's dimensions."""
    theta, scaling = _theta_and_scaling(config)
    fraction = 1 if isinstance(scaling, ProportionalScaling) else rotary_fraction(config)
    if fraction != 1 and int(fraction * head_dim) != size:
        raise StartupError(
            f"config.json: partial_rotary_factor is {fraction}, but this model rotates {size} "
            f"of a head's {head_dim} dimensions"
        )
    if size % 2 or not 0 < size <= head_dim:
        raise StartupError(f"config.json: {size} of a head's {head_dim} dimensions can't rotate")
    return RopeSpec(size, theta, scaling, adjacent)


def with_rope_of_kind(config: HFConfig, kind: str) -> HFConfig:
    """The config as one kind of layer reads it, in a family whose kinds have ropes of their own.

    A `rope_scaling` that names no kind is for the full layers.
    """
    chosen = {}
    for key in ("rope_parameters", "rope_scaling"):
        given = config.get(key) or {}
        if given.keys() <= {FULL, SLIDING}:
            chosen[key] = given.get(kind)
        elif key == "rope_scaling":
            chosen[key] = given if kind == FULL else None
        else:
            raise StartupError(f"config.json: {key} must hold {FULL} and {SLIDING}; got {', '.join(given)}")
    return config | chosen


def count_of(config: HFConfig, key: str, default: int | None = None) -> int:
    return int(_value_of(config, key, default, Count, "a positive integer"))


def size_of(config: HFConfig, key: str, default: int) -> int:
    """Reads a count that may be zero."""
    return int(_value_of(config, key, default, _Size, "0 or a positive integer"))


def number_of(config: HFConfig, key: str, default: float) -> float:
    return float(_value_of(config, key, default, Positive, "a positive number"))


def switch_of(config: HFConfig, key: str, default: bool = False) -> bool:
    return bool(_value_of(config, key, default, bool, "true or false"))


def layer_kinds(config: HFConfig, key: str, *known: str) -> list[str] | None:
    """Reads a list, or a string of letters, that has an entry for each layer. None if it is absent."""
    if not (kinds := config.get(key)):
        return None
    if unknown := [kind for kind in kinds if kind not in known]:
        raise StartupError(f"config.json: {key} has {unknown[0]!r}; minisgl knows {', '.join(known)}")
    if len(kinds) < (layers := count_of(config, "num_hidden_layers")):
        raise StartupError(f"config.json: {key} has {len(kinds)} entries for {layers} layers")
    return list(kinds[:layers])


def rotary_fraction(config: HFConfig) -> float:
    """The fraction of a head's dimensions that rotate."""
    return number_of(config | rope_settings(config), "partial_rotary_factor", 1)


def require_usual(config: HFConfig, **usual: Any) -> None:
    """Refuses any other value for these keys, since it would describe a network that we don't build."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise StartupError(f"config.json: {key} {config[key]!r} is not supported in this family")


def require_one_of(config: HFConfig, key: str, *known: Any) -> None:
    if config.get(key) not in (None, *known):
        raise StartupError(
            f"config.json: {key} {config[key]!r} is not supported; minisgl takes {', '.join(map(str, known))}"
        )


def windows_of(config: HFConfig, first_layer: int) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, the layers from `first_layer` on have one."""
    window = None if config["sliding_window"] is None else count_of(config, "sliding_window")
    if kinds := layer_kinds(config, "layer_types", FULL, SLIDING):
        return [window if kind == SLIDING else None for kind in kinds]
    return [window if layer >= first_layer else None for layer in layers_of(config)]


def _value_of(config: HFConfig, key: str, default: Any, kind: Any, described: str) -> Any:
    """Reads a key as a value of type `kind`. Null means absent. Without a default, the key is required."""
    if config.get(key) is None and default is not None:
        return default
    try:
        return msgspec.convert(config[key], kind, strict=False)
    except msgspec.ValidationError:
        raise StartupError(f"config.json: {key} must be {described}; got {config[key]!r}") from None


def rope_settings(config: HFConfig) -> dict[str, Any]:
    """transformers 5 nests all in `rope_parameters`. Model cards say to add `rope_scaling` beside it."""
    settings: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        given = {key: value for key, value in (config.get(name) or {}).items() if value is not None}
        if any(isinstance(value, dict) for value in given.values()):
            raise StartupError(f"config.json: {name} for each kind of layer is not supported in this family")
        if "type" in given:
            given.setdefault("rope_type", given["type"])
        elif "factor" in given and "rope_type" not in given:
            raise StartupError(f"config.json: {name} has a factor, but no rope_type")
        settings |= given
    return settings


def _theta_and_scaling(config: HFConfig) -> tuple[float, RopeScaling | None]:
    rope = rope_settings(config)
    theta, kind = number_of(config | rope, "rope_theta", 10000), rope.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise StartupError(f"config.json: unknown rope type {kind!r}; minisgl knows {', '.join(_ROPE_TYPES)}")
    if kind == "default":
        return theta, None
    positions, original = count_of(config, "max_position_embeddings"), "original_max_position_embeddings"
    rope[original] = count_of(config, original, count_of(rope, original, positions))
    if kind == "yarn":
        rope.setdefault("factor", positions / rope[original])
    if kind == "proportional":
        rope["partial_rotary_factor"] = rotary_fraction(config)
    return theta, msgspec.convert(rope, RopeScaling, strict=False)
