"""Applies --hf-overrides to a config.json."""

from typing import Any

from minisgl.core import StartupError
from minisgl.models.wrapped_config import ROPE_KEYS, SHARED_KEYS, TEXT_CONFIG

_APART_FROM_SCALING = ("rope_theta", "partial_rotary_factor")


def with_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with each key of `overrides` replaced.

    The language model's keys may be given bare or under `text_config`, wherever the config itself has them.
    """
    bare = dict(overrides)
    if not isinstance(nested := bare.pop(TEXT_CONFIG, {}), dict):
        raise StartupError(f"--hf-overrides: {TEXT_CONFIG} must be an object; got {nested!r:.40}")
    if not isinstance(text := config.get(TEXT_CONFIG), dict):
        return _replaced(config, bare | nested)
    outer = {key: value for key, value in bare.items() if key in config or key in SHARED_KEYS}
    outer |= {key: value for key, value in nested.items() if key in SHARED_KEYS}
    inner = {key: value for key, value in bare.items() if key != "model_type"} | nested  # each has its own
    return config | outer | {TEXT_CONFIG: _replaced(text, inner)}


def _replaced(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Replace keys in one level of a config.

    RoPE needs care, because scaling has two possible keys, and theta may be at the top level or nested with
    the scaling. New scaling replaces the old under either key and keeps theta. A new theta works in both
    layouts.
    """
    config = dict(config)
    if overrides.keys() & {*ROPE_KEYS, *_APART_FROM_SCALING}:
        for name in ROPE_KEYS:
            if isinstance(nested := config.pop(name, None), dict):
                config |= {key: nested[key] for key in _APART_FROM_SCALING if nested.get(key) is not None}
                if overrides.keys().isdisjoint(ROPE_KEYS):
                    config[name] = {key: nested[key] for key in nested.keys() - _APART_FROM_SCALING}
    return config | overrides
