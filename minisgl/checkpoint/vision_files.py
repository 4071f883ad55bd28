"""Decides whether a model is served with its vision tower, from its files and the flags."""

from pathlib import Path

from minisgl.checkpoint.folder import PREPROCESSOR, PROCESSOR, has_any_weights, read_optional_json
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec, VisionSpec
from minisgl.models.hf_config import HFConfig
from minisgl.models.vision.config import has_vision, vision_spec


def chosen_vision(settings: HFConfig, spec: ModelSpec, folder: Path, config: Config) -> VisionSpec | None:
    """The tower, unless the flags leave it out, or the weights came without an image processor's settings."""
    if not config.max_images or not has_vision(settings):
        return None
    nested = read_optional_json(folder / PROCESSOR).get("image_processor")
    processor = nested if isinstance(nested, dict) else read_optional_json(folder / PREPROCESSOR)
    if not processor and (has_any_weights(folder) or not (config.dry_run or config.dummy_weight)):
        return None
    try:
        return vision_spec(settings, spec, processor, config.mm_processor_kwargs or {})
    except StartupError as error:
        raise without_tower(error) from None


def without_tower(error: StartupError) -> StartupError:
    return StartupError(f"{error}; --language-model-only serves text without the vision tower")
