"""Chooses the config, weights and tokenizer to read. A folder may have the HF format and Mistral's."""

import importlib.util
from pathlib import Path

from minisgl.checkpoint.folder import (
    CONFIG,
    CONSOLIDATED,
    PARAMS,
    SINGLE_FILE,
    TEKKEN,
    TIKTOKEN,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    has_files,
    tokenizer_code,
    weight_files,
)
from minisgl.config import Config
from minisgl.core import StartupError


def config_file(folder: Path, config: Config) -> Path:
    names = _candidates(config.config_format, (CONFIG,), PARAMS, config)
    return folder / next((name for name in names if (folder / name).exists()), names[0])


def tokenizer_files(config: Config) -> tuple[str, ...]:
    """The file names that can hold the tokenizer, in order of preference."""
    return _candidates(config.tokenizer_mode, TOKENIZER_FILES, TEKKEN, config)


def tokenizer_file(folder: Path, config: Config) -> str | None:
    return next((name for name in tokenizer_files(config) if (folder / name).exists()), None)


def weight_sets(folder: Path, config: Config) -> dict[str, list[str]]:
    """List the weight files of each allowed format, preferred format first.

    The keys are the formats' unsharded file names, such as model.safetensors.
    """
    if config.dummy_weight:
        return {SINGLE_FILE: []}
    is_unambiguous = config.load_format == "auto" and not (folder / PARAMS).exists()
    names = _candidates("hf" if is_unambiguous else config.load_format, (SINGLE_FILE,), CONSOLIDATED, config)
    return {name: weight_files(folder, name) for name in names}


def chosen_weights(folder: Path, config: Config) -> tuple[str, list[str]]:
    """Return the first entry of `weight_sets` whose files all exist, or else the first entry."""
    sets = list(weight_sets(folder, config).items())
    return next((pair for pair in sets if has_files(folder, pair[1])), sets[0])


def require_mistral_common() -> None:
    if not importlib.util.find_spec("mistral_common"):
        raise StartupError(f"{TEKKEN} needs the mistral-common package: pip install 'mistral-common>=1.13'")


def require_tiktoken_code(folder: Path, config: Config) -> None:
    """Without the checkpoint's code, transformers would split text by another model's rules, and not warn."""
    if not (code := tokenizer_code(folder)):
        raise StartupError(
            f"{folder} has only a {TIKTOKEN}, and {TOKENIZER_CONFIG} names no code to read it (auto_map)"
        )
    if not config.trust_remote_code:
        raise StartupError(
            f"the tokenizer in {folder} is the checkpoint's own code, {', '.join(code)}; "
            "--trust-remote-code lets it run"
        )
    if not importlib.util.find_spec("tiktoken"):
        raise StartupError(f"{TIKTOKEN} needs the tiktoken package: pip install 'tiktoken>=0.12'")


def _candidates(flag: str, transformers: tuple[str, ...], mistral: str, config: Config) -> tuple[str, ...]:
    """The file names that a format flag allows, in order of preference."""
    if flag != "auto":
        return (mistral,) if flag == "mistral" else transformers
    return (mistral, *transformers) if config.config_format == "mistral" else (*transformers, mistral)
