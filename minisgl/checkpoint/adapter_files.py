"""Reads a LoRA adapter from PEFT's files, and refuses the settings that we don't implement."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import msgspec

from minisgl.checkpoint.folder import read_json
from minisgl.checkpoint.hubs.fetching import local_folder, source_of
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.changes import Adapter, LoadAdapter

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MAX_BYTES = 2**31
# PEFT's variants of LoRA are switched on by one of these, or by a key that starts with "use_".
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations subtract from it


class _Scaling(msgspec.Struct):
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None


def first_adapters(config: Config) -> list[LoadAdapter]:
    """Reads those of --lora-modules. Raises StartupError."""
    try:
        return [LoadAdapter(name, read_adapter(path, config)) for name, path in config.adapter_paths]
    except StartupError as error:
        raise StartupError(f"--lora-modules: {error}") from None


def read_adapter(path: str, config: Config) -> Adapter:
    """`path` is a folder or a hub id. Raises StartupError. The workers check the tensors."""
    folder = _folder(dataclasses.replace(config, model_path=path, revision=None, lora_modules=None))
    settings = read_json(folder / _CONFIG)
    _check(settings, folder / _CONFIG)
    try:
        scaling = msgspec.convert(settings, _Scaling)
        for pattern in scaling.alpha_pattern or ():
            re.compile(f"({pattern})")
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"{folder / _CONFIG} has a bad value: {error}") from None
    try:
        if (folder / _WEIGHTS).stat().st_size > _MAX_BYTES:
            raise StartupError(f"{folder / _WEIGHTS} is larger than {_MAX_BYTES // 2**30} GiB")
        weights = (folder / _WEIGHTS).read_bytes()
    except OSError as error:
        raise StartupError(f"can't read {folder / _WEIGHTS}: {error.strerror}") from None
    (digest := hashlib.sha256(msgspec.json.encode(scaling))).update(weights)
    return Adapter(
        digest.hexdigest(), weights, scaling.lora_alpha, scaling.alpha_pattern or {}, bool(scaling.use_rslora)
    )


def _folder(config: Config) -> Path:
    try:
        if folder := local_folder(config):
            return folder
        cached = (source := source_of(config)).cached_folder()
        return cached if cached and (cached / _WEIGHTS).exists() else source.download([_CONFIG, _WEIGHTS])
    except StartupError as error:
        raise StartupError(str(error).replace("--model-path", "the adapter", 1)) from None


def _check(settings: dict[str, Any], path: Path) -> None:
    variants = [key for key in settings if key.startswith("use_") and key != "use_rslora"]
    refused = [key for key in (*_UNSUPPORTED, *variants) if settings.get(key)]
    for key, allowed in ("peft_type", ("LORA",)), ("bias", ("none",)), ("init_lora_weights", _KEEPS_THE_BASE):
        refused += [key] if settings.get(key) not in (None, *allowed) else []
    if refused:
        key = refused[0]
        raise StartupError(
            f"{path}: {key} {settings[key]!r:.100} is not supported; merge the adapter into the weights"
        )
