"""From --model-path to a checked `Checkpoint`, before anything slow starts."""

import logging
from pathlib import Path
from typing import Any

from minisgl.config import Config
from minisgl.core import RequestError, SamplingParams, StartupError
from minisgl.core.model_spec import Checkpoint
from minisgl.models import hub
from minisgl.models.families import model_spec
from minisgl.models.folder import TOKENIZER_FILES, has_tokenizer, read_json, weight_files

logger = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def open_checkpoint(config: Config) -> Checkpoint:
    folder = Path(config.model_path).expanduser()
    if folder.is_file():
        raise StartupError(f"--model-path {config.model_path!r} is a file; give the folder with config.json")
    if not folder.is_dir():
        folder = _from_hub(config)

    hf_config = read_json(folder / "config.json")
    spec = model_spec(hf_config)
    for name in (needed := _needed_weights(folder, config)):
        if not (folder / name).is_file():
            raise StartupError(f"{folder / name} is missing; the weights must be there, as safetensors")
    if not has_tokenizer(folder):
        raise StartupError(f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")

    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    return Checkpoint(
        folder=str(folder.absolute()),
        spec=spec,
        weight_files=tuple(needed),
        eos_ids=_eos_ids(hf_config, spec.vocab_size) | _eos_ids(generation, spec.vocab_size),
        sampling_defaults=_sampling_defaults(generation),
    )


def _from_hub(config: Config) -> Path:
    """A complete cached copy is used as it is, so that a start never depends on the network."""
    cached = hub.cached_folder(config.model_path)
    if (
        cached
        and has_tokenizer(cached)
        and all((cached / f).exists() for f in _needed_weights(cached, config))
    ):
        return cached
    folder = hub.download(config.model_path, list(_SMALL_FILES))
    model_spec(read_json(folder / "config.json"))  # refuse it before the gigabytes
    if needed := _needed_weights(folder, config):
        logger.info("Downloading the weights of %s", config.model_path)
        folder = hub.download(config.model_path, [*_SMALL_FILES, *needed])
    return folder


def _needed_weights(folder: Path, config: Config) -> list[str]:
    return [] if config.dummy_weight else weight_files(folder)


def _eos_ids(settings: dict[str, Any], vocab_size: int) -> frozenset[int]:
    given = settings.get("eos_token_id")
    tokens = given if isinstance(given, list) else [given]
    return frozenset(token for token in tokens if isinstance(token, int) and 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"generation_config.json: {error}") from None
    return defaults
