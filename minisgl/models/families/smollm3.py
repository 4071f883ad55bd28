"""SmolLM3: Llama, with no rope in every fourth layer."""

from msgspec.structs import replace

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    count_of,
    dense_mlps,
    layers_of,
    model_of,
    switch_of,
    windows_of,
)

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "sliding_window": None,
    "tie_word_embeddings": True,
}


def smollm3(config: HFConfig) -> ModelSpec:
    config = _DEFAULTS | config
    has_rope, bias = _has_rope(config), switch_of(config, "attention_bias")
    windows = windows_of(config, first_layer=0)
    if not config.get("layer_types"):  # then only the layers without rope can slide
        slides = switch_of(config, "use_sliding_window")
        windows = [one if slides and not rope else None for one, rope in zip(windows, has_rope, strict=True)]
    layers = attention_layers(config, windows, qkv_bias=bias, output_bias=bias)
    mixers = [one if rope else replace(one, rope=None) for one, rope in zip(layers, has_rope, strict=True)]
    return model_of(config, mixers, dense_mlps(config, bias=switch_of(config, "mlp_bias")))


def _has_rope(config: HFConfig) -> list[bool]:
    """Whether each layer has rope. Despite its name, a 1 in `no_rope_layers` says that it has."""
    layers, period = layers_of(config), count_of(config, "no_rope_layer_interval", 4)
    given = config.get("no_rope_layers") or [(layer + 1) % period != 0 for layer in layers]
    if len(given) < len(layers) or any(one not in (0, 1) for one in given):
        raise StartupError(f"config.json: no_rope_layers must have a 0 or 1 for each of {len(layers)} layers")
    if not any(has_rope := [bool(given[layer]) for layer in layers]):
        raise StartupError("config.json: no_rope_layers, or their interval, must leave some layer its rope")
    return has_rope
