"""Finds or fetches the tokenizer of --tokenizer and --tokenizer-revision."""

import dataclasses
import logging
from pathlib import Path

from minisgl.checkpoint.file_choice import tokenizer_file
from minisgl.checkpoint.folder import SMALL_FILES
from minisgl.checkpoint.hubs.fetching import OPTIONAL_TIMEOUT, fetch_trusted_code, local_folder, source_of
from minisgl.checkpoint.hubs.source import HubError
from minisgl.config import Config
from minisgl.core import StartupError

logger = logging.getLogger(__name__)


def separate_tokenizer(config: Config) -> Path | None:
    """Return the tokenizer's folder, downloading it if needed, or None if it is the model's own."""
    path = config.tokenizer or config.model_path
    if path == config.model_path and config.tokenizer_revision in (None, config.revision):
        return None
    config = dataclasses.replace(config, model_path=path, revision=config.tokenizer_revision)
    try:
        return local_folder(config) or _fetch(config)
    except StartupError as error:
        raise StartupError(str(error).replace("--model-path", "--tokenizer", 1)) from None


def _fetch(config: Config) -> Path:
    source = source_of(config)
    folder = source.cached_folder()
    if not folder or not tokenizer_file(folder, config):
        folder = source.download(list(SMALL_FILES))
    elif not all((folder / name).is_file() or source.is_known_absent(folder, name) for name in SMALL_FILES):
        try:
            folder = source.download(list(SMALL_FILES), OPTIONAL_TIMEOUT)
        except HubError as error:
            logger.warning(
                "The cached tokenizer of %s may lack files, and %s", config.model_path, error.reason
            )
    fetch_trusted_code(source, folder, config)
    return folder
