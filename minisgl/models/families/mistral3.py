"""Mistral 3, for text: a Mistral beside a vision tower, or a Ministral 3, which scales its queries."""

from msgspec.structs import replace

from minisgl.core.model_spec import ModelSpec, QueryScaling
from minisgl.models.families.mistral import mistral
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    count_of,
    dense_mlps,
    model_of,
    number_of,
    require_one_of,
    windows_of,
)

_VISION_MODULES = ("vision_tower", "multi_modal_projector")
_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def mistral3(config: HFConfig) -> ModelSpec:
    require_one_of(config, "model_type", "mistral", "ministral3")  # of `text_config`
    text = ministral3 if config.get("model_type") == "ministral3" else mistral
    return replace(text(config), skipped_modules=_VISION_MODULES)


def ministral3(config: HFConfig) -> ModelSpec:
    config = _DEFAULTS | config
    mixers = attention_layers(config, windows_of(config, first_layer=0), query_scaling=_query_scaling(config))
    return model_of(config, mixers, dense_mlps(config))


def _query_scaling(config: HFConfig) -> QueryScaling | None:
    """The rope settings are required, since transformers would fill in those of one particular model."""
    if not (rope := (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})):
        raise KeyError("rope_parameters")
    if not rope.get("llama_4_scaling_beta"):
        return None
    beta = number_of(rope, "llama_4_scaling_beta", 0.1)
    return QueryScaling(beta, count_of(rope, "original_max_position_embeddings"))
