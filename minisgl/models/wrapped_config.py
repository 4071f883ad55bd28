"""Finds the language model's settings in the config.json of a model that also takes images."""

from minisgl.core import StartupError
from minisgl.models.hf_config import HFConfig

TEXT_CONFIG = "text_config"
# These describe the whole checkpoint, and may stand inside `text_config`, outside it, or in both places.
SHARED_KEYS = ("architectures", "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
ROPE_KEYS = ("rope_parameters", "rope_scaling")


def unwrapped(config: HFConfig) -> HFConfig:
    """Returns the config as a text-only model would have it. Of a shared key, the outer value counts."""
    if (text := config.get(TEXT_CONFIG)) is None:
        return config
    if not isinstance(text, dict):
        raise StartupError(f"config.json: {TEXT_CONFIG} must be an object; got {text!r:.40}")
    for key in ROPE_KEYS:
        if config.get(key) and config[key] != text.get(key):
            raise StartupError(f"config.json: {key} would have no effect there; move it into {TEXT_CONFIG}")
    return text | {key: config[key] for key in SHARED_KEYS if config.get(key) is not None}
