"""From config.json and the image processor's settings to a `VisionSpec`, with a function for each family."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec, VisionSpec
from minisgl.models.hf_config import Fields, HFConfig, count_of, rope_settings, size_of
from minisgl.models.wrapped_config import unwrapped

# Qwen's own settings allow 16,384, for which the tower would need gigabytes that every text request pays for.
MAX_QWEN_TOKENS = 4096


def has_vision(config: HFConfig) -> bool:
    """Whether the config describes a vision tower that we can run."""
    return isinstance(config.get("vision_config"), dict) and str(config.get("model_type")) in _FAMILIES


def vision_spec(config: HFConfig, text: ModelSpec, processor: Fields, overrides: Fields) -> VisionSpec:
    """`processor` is from the checkpoint's files, and `overrides` from --mm-processor-kwargs."""
    try:
        fields = _FAMILIES[config["model_type"]](config, text, processor, overrides)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}, which images need") from None
    except (ValueError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise StartupError(f"a setting for images has a bad value: {error}") from None
    spec = VisionSpec(model_type=config["model_type"], config=config, **fields)
    if spec.token_id >= text.vocab_size:
        raise StartupError(f"config.json: the image token {spec.token_id} is beyond the vocabulary")
    if spec.deepstack_layers >= len(text.layers):
        raise StartupError("config.json: deepstack_visual_indexes must be fewer than the decoder's layers")
    return spec


def _qwen(config: HFConfig, text: ModelSpec, processor: Fields, overrides: Fields, version: int) -> Fields:
    tower = config["vision_config"]
    patch, merge = (
        count_of(tower, "patch_size", 16 if version == 3 else 14),
        count_of(tower, "spatial_merge_size", 2),
    )
    cell = (patch * merge) ** 2
    least, most = _pixel_range(processor, (4 * cell, MAX_QWEN_TOKENS * cell))
    least, most = _pixel_range(overrides, (least, min(most, MAX_QWEN_TOKENS * cell)))
    size = {"shortest_edge": min(least, most), "longest_edge": most}  # they count pixels, despite the names
    settings = processor | overrides | {"size": size, "min_pixels": None, "max_pixels": None}
    return {
        "processor": {"patch_size": patch, "merge_size": merge} | settings,
        "token_id": size_of(config, "image_token_id", 151655),
        "max_tokens": max(1, most // cell),
        "patches_per_token": merge**2,
        "rope_axes": _rope_axes(config, text, interleaved=version == 3),
        "deepstack_layers": len(tower.get("deepstack_visual_indexes", [8, 16, 24]))
        if config["model_type"].startswith("qwen3_vl")
        else 0,
    }


def _pixel_range(settings: Fields, usual: tuple[int, int]) -> tuple[int, int]:
    size = settings.get("size") or {}
    least = settings.get("min_pixels") or size.get("shortest_edge") or usual[0]
    return int(least), int(settings.get("max_pixels") or size.get("longest_edge") or usual[1])


def _rope_axes(config: HFConfig, text: ModelSpec, interleaved: bool) -> tuple[int, ...]:
    """Qwen2.5-VL gives each axis one run of the frequencies. Later models deal them out in turn."""
    count = next(layer.mixer.rope.size for layer in text.layers if layer.mixer.rope) // 2
    usual = (
        [11, 11, 10] if "qwen3_5" in config["model_type"] else [24, 20, 20] if interleaved else [16, 24, 24]
    )
    given = rope_settings(unwrapped(config)).get("mrope_section", usual)
    sections = msgspec.convert(given, tuple[int, int, int])
    if interleaved:
        return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in range(count))
    if sum(sections) != count or min(sections) < 0:
        raise ValueError(f"mrope_section must add up to {count}")
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))


def _gemma3(config: HFConfig, text: ModelSpec, processor: Fields, overrides: Fields) -> Fields:
    tower, tokens = config["vision_config"], count_of(config, "mm_tokens_per_image", 256)
    side, settings = count_of(tower, "image_size", 224), processor | overrides
    if settings.get("do_pan_and_scan"):
        raise ValueError("do_pan_and_scan is not supported")
    return {
        "processor": {"size": {"height": side, "width": side}} | settings,
        "token_id": size_of(config, "image_token_index", size_of(config, "image_token_id", 262144)),
        "max_tokens": tokens,
        "patches_per_token": (side // count_of(tower, "patch_size", 16)) ** 2 // tokens,
    }


def _gemma4(config: HFConfig, text: ModelSpec, processor: Fields, overrides: Fields) -> Fields:
    return {
        "processor": processor | overrides,
        "token_id": size_of(config, "image_token_id", 258880),
        "max_tokens": count_of(processor | overrides, "max_soft_tokens", 280),
        "patches_per_token": count_of(config["vision_config"], "pooling_kernel_size", 3) ** 2,
        "pad_id": size_of(unwrapped(config), "pad_token_id", 0),
    }


def _smolvlm(config: HFConfig, text: ModelSpec, processor: Fields, overrides: Fields) -> Fields:
    tower, merged = config["vision_config"], count_of(config, "scale_factor", 2) ** 2
    side = count_of(tower, "image_size", 224)
    return {
        "processor": {"max_image_size": {"longest_edge": side}} | processor | overrides,
        "token_id": size_of(config, "image_token_id", 128257),
        "max_tokens": (side // count_of(tower, "patch_size", 32)) ** 2 // merged,
        "patches_per_token": merged,
    }


_FAMILIES: Mapping[str, Callable[..., dict[str, Any]]] = MappingProxyType(
    {
        "qwen2_5_vl": partial(_qwen, version=2),
        **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), partial(_qwen, version=3)),
        "gemma3": _gemma3,
        "gemma4": _gemma4,
        **dict.fromkeys(("idefics3", "smolvlm"), _smolvlm),
    }
)
