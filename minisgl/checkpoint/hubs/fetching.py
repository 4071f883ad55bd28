"""Decides which of a model's files to download from its hub, and whether the cached ones are enough."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from minisgl.checkpoint.file_choice import chosen_weights, config_file, tokenizer_file, weight_sets
from minisgl.checkpoint.folder import (
    AWQ_CONFIG,
    CONFIG,
    GENERATION,
    GPTQ_CONFIG,
    MODELOPT_CONFIG,
    PARAMS,
    POOLING_FILES,
    PREPROCESSOR,
    PROCESSOR,
    SMALL_FILES,
    TEKKEN,
    TEMPLATE,
    TOKENIZER_CONFIG,
    has_files,
    read_optional_json,
    tokenizer_code,
)
from minisgl.checkpoint.hubs.source import HubError, Source
from minisgl.checkpoint.pooling_files import module_files
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.models.encoders.config import is_encoder

logger = logging.getLogger(__name__)

OPTIONAL_TIMEOUT = 2.0  # seconds to wait for the hub when the cached files are enough to start


def local_folder(config: Config) -> Path | None:
    """Return --model-path as a folder, or None if it is not one and so may be a hub id."""
    # Unlike pathlib, os.path doesn't raise for an unknown ~user or a folder that we may not enter.
    folder = Path(os.path.expanduser(config.model_path))
    if os.path.isfile(folder):
        raise StartupError(f"--model-path {config.model_path!r} is a file; give the folder with config.json")
    if not os.path.isdir(folder):
        return None
    if config.revision not in (None, "main", folder.name):  # the hub's cache names its folders by commit
        raise StartupError(f"--model-path {config.model_path!r} is a folder, which has no revisions")
    return folder


def source_of(config: Config) -> Source:
    """Return the client for the hub that --model-source names."""
    # Imported late, so that a start from a local folder doesn't wait for the hub's client.
    from minisgl.checkpoint.hubs.huggingface_source import HuggingFace
    from minisgl.checkpoint.hubs.modelscope_source import ModelScope

    return ModelScope(config) if config.model_source == "modelscope" else HuggingFace(config)


def fetch_model(config: Config, check: Callable[[Path, Config], object]) -> Path:
    """Returns the model's cached folder, after fetching what it lacks. A complete one needs no network.

    `check` sees the small files first, and may refuse the model before its weights are fetched.
    """
    source = source_of(config)
    cached = source.cached_folder()
    if not cached or not can_start(cached, config):
        folder = source.download(list(SMALL_FILES))
    elif lacking := [
        name
        for name in _optional_files(cached, config)
        if not (cached / name).is_file() and not source.is_known_absent(cached, name)
    ]:
        try:
            folder = source.download(list(SMALL_FILES), OPTIONAL_TIMEOUT)
        except HubError as error:
            logger.warning(
                "The cached copy of %s lacks %s, which the model may have. Starting without, since %s",
                config.model_path,
                ", ".join(lacking),
                error.reason,
            )
            return cached
    else:
        return cached

    check(_with_modules(source, folder), config)
    fetch_trusted_code(source, folder, config)
    # Only a download shows whether the hub has a set of weights.
    for weights in weight_sets(folder, config).values():
        if has_files(folder, chosen_weights(folder, config)[1]):
            break
        logger.info("Downloading the weights of %s", config.model_path)
        source.download(weights)
    return folder


def fetch_config(config: Config) -> Path:
    """Returns the model's cached folder, with the files that describe its architecture and quantisation."""
    source = source_of(config)
    names = [CONFIG, PARAMS, MODELOPT_CONFIG, AWQ_CONFIG, GPTQ_CONFIG, PROCESSOR, PREPROCESSOR]
    names += POOLING_FILES
    cached = source.cached_folder()
    if not cached or not config_file(cached, config).exists():
        return _with_modules(source, source.download(names))
    is_known = (cached / MODELOPT_CONFIG).is_file() or source.is_known_absent(cached, MODELOPT_CONFIG)
    if not is_known and not can_start(cached, config):  # another program may have fetched config.json alone
        with contextlib.suppress(HubError):
            return _with_modules(source, source.download(names, OPTIONAL_TIMEOUT))
    return _with_modules(source, cached)


def _with_modules(source: Source, folder: Path) -> Path:
    """Fetches the files that sentence-transformers keeps in subfolders, which only modules.json names."""
    return folder if has_files(folder, names := module_files(folder)) else source.download(names)


def can_start(folder: Path, config: Config) -> bool:
    """Whether the folder has a config, a tokenizer and all the weights."""
    needed = [config_file(folder, config).name, *_trusted_code(folder, config)]
    needed += chosen_weights(folder, config)[1] + module_files(folder)
    return has_tokenizer(folder, config) and has_files(folder, needed)


def has_tokenizer(folder: Path, config: Config) -> bool:
    """Whether the folder has a tokenizer, or needs none because --tokenizer names another."""
    return bool(config.tokenizer not in (None, config.model_path) or tokenizer_file(folder, config))


def _optional_files(folder: Path, config: Config) -> list[str]:
    """List the files that a model need not have, but that change its replies if it does."""
    if (tokenizer := tokenizer_file(folder, config)) == TEKKEN:
        return [GENERATION]
    names, settings = (
        [GENERATION, TOKENIZER_CONFIG, "tokenizer.json"],
        read_optional_json(folder / TOKENIZER_CONFIG),
    )
    if not settings.get("chat_template"):
        names.append(TEMPLATE)
    if not settings.get("eos_token"):
        names.append("special_tokens_map.json")
    if tokenizer != "tokenizer.json":
        names += ["added_tokens.json", "merges.txt"]
    if is_encoder(model := read_optional_json(folder / CONFIG)) or config.chosen_task not in (
        "auto",
        "generate",
    ):
        names += POOLING_FILES
    if "vision_config" in model and not (folder / PREPROCESSOR).exists():
        names += [PROCESSOR, PREPROCESSOR]
    return names


def fetch_trusted_code(source: Source, folder: Path, config: Config) -> None:
    """Fetch the tokenizer's Python files. Only a file's text shows which others it needs."""
    asked: list[str] = []
    while (code := _trusted_code(folder, config)) != asked and not has_files(folder, code):
        source.download(asked := code)


def _trusted_code(folder: Path, config: Config) -> list[str]:
    """List the tokenizer's Python files, if --trust-remote-code allows them to run."""
    return tokenizer_code(folder) if config.trust_remote_code else []
