"""Kimi K2.5, as text: DeepSeek V3's network behind a vision tower."""

from msgspec.structs import replace

from minisgl.core.model_spec import ModelSpec
from minisgl.models.families.deepseek_v3 import deepseek_v3
from minisgl.models.hf_config import HFConfig, require_one_of


def kimi_k25(config: HFConfig) -> ModelSpec:
    require_one_of(config, "model_type", "kimi_k2", "deepseek_v3")
    spec = deepseek_v3(config)
    return replace(spec, skipped_modules=(*spec.skipped_modules, "vision_tower", "mm_projector"))
