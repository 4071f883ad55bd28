"""Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 beside a vision tower."""

from msgspec.structs import replace

from minisgl.core.model_spec import ModelSpec
from minisgl.models.families.qwen2 import qwen2
from minisgl.models.families.qwen3 import qwen3
from minisgl.models.families.qwen3_moe import qwen3_moe
from minisgl.models.hf_config import HFConfig, require_usual
from minisgl.models.wrapped_config import ROPE_KEYS

_QWEN2_5_DEFAULTS = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
}
_QWEN3_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}


def qwen2_5_vl(config: HFConfig) -> ModelSpec:
    config = _QWEN2_5_DEFAULTS | config
    for key in ROPE_KEYS:
        # The published configs call unscaled rope "mrope".
        given = (config.get(key) or {}).items()
        config[key] = {name: "default" if value == "mrope" else value for name, value in given}
    return replace(qwen2(config), skipped_modules=("visual",))


def qwen3_vl(config: HFConfig) -> ModelSpec:
    require_usual(config, use_sliding_window=False)
    config = _QWEN3_DEFAULTS | {"num_key_value_heads": 32} | config
    return replace(qwen3(config), skipped_modules=("visual",))


def qwen3_vl_moe(config: HFConfig) -> ModelSpec:
    require_usual(config, use_sliding_window=False, norm_topk_prob=True)
    config = _QWEN3_DEFAULTS | {"num_key_value_heads": 16, "num_experts_per_tok": 4} | config
    return replace(qwen3_moe(config | {"norm_topk_prob": True}), skipped_modules=("visual",))
