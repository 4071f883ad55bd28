"""Gemma 4: Gemma 3's block with plain norms, a scalar on each layer's output, and wider heads in full layers.

26B-A4B runs experts beside each dense MLP. E2B and E4B have per-layer inputs, and their last layers share KV.
"""

from minisgl.core import StartupError
from minisgl.core.model_spec import AttentionSpec, DenseMLP, Experts, ModelSpec
from minisgl.models.families import gemma3
from minisgl.models.hf_config import (
    FULL,
    SLIDING,
    HFConfig,
    count_of,
    experts_of,
    layers_of,
    require_one_of,
    require_usual,
    size_of,
    switch_of,
)

_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_TOWERS = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


def gemma4(config: HFConfig) -> ModelSpec:
    config = _DEFAULTS | config | {"rope_parameters": config.get("rope_parameters") or _ROPES}
    require_one_of(config, "use_bidirectional_attention", "vision")  # text stays causal
    if per_layer_input_size := size_of(config, "hidden_size_per_layer_input", 256):
        table = {"vocab_size_per_layer_input": count_of(config, "vocab_size_per_layer_input", 262144)}
        require_usual(table, vocab_size_per_layer_input=count_of(config, "vocab_size"))
    mixers = _attention(config)
    # The files may hold K and V weights for the layers that share another's cache.
    idle = [
        f"layers.{layer}.self_attn.{module}"
        for layer, mixer in enumerate(mixers)
        if mixer.kv_from is not None
        for module in ("k_proj", "v_proj", "k_norm")
    ]
    return gemma3.gemma_model(
        config | {"per_layer_config": None},
        mixers,
        [_mlp(config, shares_kv=mixer.kv_from is not None) for mixer in mixers],
        layer_scalars=True,
        per_layer_input_size=per_layer_input_size,
        renames=((".gate.", ".router.proj."),),
        skipped_modules=(*_TOWERS, *idle),
    )


def _attention(config: HFConfig) -> list[AttentionSpec]:
    kinds = [*gemma3.gemma_kinds(config, 6)[:-1], FULL]  # transformers makes the last one full, too
    shared = size_of(config, "num_kv_shared_layers", 0)
    owners = kinds[: max(0, len(kinds) - shared)]
    if set(owners) != set(kinds):
        raise StartupError(f"config.json: num_kv_shared_layers {shared} leaves a kind of layer without KV")
    last_owner = {kind: layer for layer, kind in enumerate(owners)}
    mixers = [
        gemma3.gemma_attention(
            config | heads,
            kind,
            scale=1.0,
            value_norm=True,
            values_from_keys=kind == FULL and switch_of(config, "attention_k_eq_v"),
            bidirectional_images=kind == SLIDING and config.get("use_bidirectional_attention") == "vision",
            kv_from=None if layer < len(owners) else last_owner[kind],
        )
        for layer, (kind, heads) in enumerate(zip(kinds, _heads(config, kinds), strict=True))
    ]
    if len({(one.window, one.head_dim, one.num_kv_heads) for one in mixers}) > len(last_owner):
        raise StartupError("config.json: per_layer_config must give all layers of a kind the same heads")
    return mixers


def _heads(config: HFConfig, kinds: list[str]) -> list[HFConfig]:
    """Each layer's overrides. Google publishes the `global` keys; transformers saves `per_layer_config`."""
    if "per_layer_config" not in config:
        full = {"head_dim": count_of(config, "global_head_dim", 512)}
        if switch_of(config, "attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = count_of(config, "num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in kinds]
    heads: dict[int, HFConfig] = {}
    for layer, given in (config["per_layer_config"] or {}).items():
        others = [key for key in given if key not in _PER_LAYER_KEYS and given[key] != config.get(key)]
        if others or not str(layer).isdecimal() or int(layer) >= len(kinds):
            raise StartupError(
                f"config.json: per_layer_config takes {' and '.join(_PER_LAYER_KEYS)} for a layer's number; "
                f"got {given} for {layer!r}"
            )
        heads[int(layer)] = given
    return [heads.get(layer, {}) for layer in layers_of(config)]


def _mlp(config: HFConfig, shares_kv: bool) -> DenseMLP | Experts:
    doubled = shares_kv and switch_of(config, "use_double_wide_mlp")
    size = count_of(config, "intermediate_size") * (2 if doubled else 1)
    if not switch_of(config, "enable_moe_block"):
        return DenseMLP(size, activation="gelu_tanh")
    keys = "num_experts", "moe_intermediate_size", "top_k_experts"
    return experts_of(config, *keys, renormalise=True, shared_size=size, activation="gelu_tanh")
