"""From --model-path to a checked `Checkpoint`, before anything slow starts."""

import logging
import os
from pathlib import Path
from typing import Any, Protocol

import msgspec

from minisgl.config import Config
from minisgl.core import RequestError, SamplingParams, StartupError
from minisgl.core.model_spec import Checkpoint, ModelSpec, Quantisation
from minisgl.models.draft_checkpoint import blaming_the_draft, check_tokens, draft_config
from minisgl.models.families import model_spec
from minisgl.models.file_choice import (
    chosen_weights,
    config_file,
    require_mistral_common,
    tokenizer_file,
    tokenizer_files,
    weight_sets,
)
from minisgl.models.folder import (
    CONFIG,
    CONSOLIDATED,
    PARAMS,
    SMALL_FILES,
    TEKKEN,
    has_files,
    read_json,
    tokenizer_code,
)
from minisgl.models.mistral_format import for_consolidated_weights, spec_of_params

logger = logging.getLogger(__name__)


class _Source(Protocol):
    """What the module for a hub has. Both calls raise StartupError."""

    def cached_folder(self, model_id: str) -> Path | None: ...

    def download(self, model_id: str, patterns: list[str]) -> Path: ...


class _Ending(msgspec.Struct):
    eos_token_id: int | list[int | None] | None = None


class _SamplingDefaults(msgspec.Struct):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def open_checkpoint(config: Config) -> Checkpoint:
    checkpoint = _with_weights(_local_folder(config) or _from_hub(config), config)
    draft = None
    if of_draft := draft_config(config):
        with blaming_the_draft():
            draft = open_checkpoint(of_draft)
        check_tokens(checkpoint, draft)
    return msgspec.structs.replace(checkpoint, draft=draft)


def read_spec(config: Config) -> ModelSpec:
    """From the config alone."""
    if not (folder := _local_folder(config)):
        folder = _source(config).cached_folder(config.model_path)
        if not folder or not config_file(folder, config).exists():
            folder = _source(config).download(config.model_path, [CONFIG, PARAMS])
    return _runnable_spec(config_file(folder, config), config)


def find_on_disk(config: Config) -> Checkpoint | None:
    """The model without its draft, if all its files are here already."""
    folder = _local_folder(config) or _source(config).cached_folder(config.model_path)
    return _with_weights(folder, config) if folder and _is_complete(folder, config) else None


def _with_weights(folder: Path, config: Config) -> Checkpoint:
    checkpoint = _read_settings(folder, config)
    weight_set, needed = chosen_weights(folder, config)
    for name in needed:
        if not (folder / name).is_file():
            raise StartupError(f"{folder / name} is missing; the weights must be there, as safetensors")
    spec = for_consolidated_weights(checkpoint.spec) if weight_set == CONSOLIDATED else checkpoint.spec
    return msgspec.structs.replace(checkpoint, spec=spec, weight_files=tuple(needed))


def _local_folder(config: Config) -> Path | None:
    # Unlike pathlib, os.path doesn't raise for an unknown ~user or a folder that we may not enter.
    folder = Path(os.path.expanduser(config.model_path))
    if os.path.isfile(folder):
        raise StartupError(f"--model-path {config.model_path!r} is a file; give the folder with config.json")
    return folder if os.path.isdir(folder) else None


def _source(config: Config) -> _Source:
    # Imported late, so that a start from a local folder doesn't wait for the hub's client.
    from minisgl.models import huggingface_source, modelscope_source

    sources: dict[str, _Source] = {"huggingface": huggingface_source, "modelscope": modelscope_source}
    return sources[config.model_source]


def _read_settings(folder: Path, config: Config) -> Checkpoint:
    """All that the small files say."""
    described_in = config_file(folder, config)
    spec = _runnable_spec(described_in, config)
    if not (tokenizer := tokenizer_file(folder, config)):
        raise StartupError(f"{folder} has no tokenizer: none of {', '.join(tokenizer_files(config))}")
    if tokenizer == TEKKEN:
        require_mistral_common()

    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    return Checkpoint(
        folder=str(folder.absolute()),
        spec=spec,
        weight_files=(),
        eos_ids=_eos_ids(read_json(described_in), described_in.name, spec.vocab_size)
        | _eos_ids(generation, generation_file.name, spec.vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        tekken=tokenizer == TEKKEN,
        trust_tokenizer_code=config.trust_remote_code,
    )


def _from_hub(config: Config) -> Path:
    """A complete cached copy is used as it is, so that a start never depends on the network."""
    source = _source(config)
    cached = source.cached_folder(config.model_path)
    if cached and _is_complete(cached, config):
        return cached
    folder = source.download(config.model_path, list(SMALL_FILES))
    _read_settings(folder, config)  # refuse it before the gigabytes
    if code := _trusted_code(folder, config):
        folder = source.download(config.model_path, [*SMALL_FILES, *code])
    # Only a download shows whether the hub has a set of weights.
    for weights in weight_sets(folder, config).values():
        if has_files(folder, chosen_weights(folder, config)[1]):
            break
        logger.info("Downloading the weights of %s", config.model_path)
        folder = source.download(config.model_path, [*SMALL_FILES, *weights])
    return folder


def _is_complete(folder: Path, config: Config) -> bool:
    needed = [config_file(folder, config).name, *_trusted_code(folder, config)]
    needed += chosen_weights(folder, config)[1]
    return bool(tokenizer_file(folder, config)) and has_files(folder, needed)


def _trusted_code(folder: Path, config: Config) -> list[str]:
    return tokenizer_code(folder) if config.trust_remote_code else []


def _runnable_spec(file: Path, config: Config) -> ModelSpec:
    spec = (spec_of_params if file.name == PARAMS else model_spec)(read_json(file))
    if config.tensor_parallel_size not in spec.rank_counts:
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} does not divide this model's "
            f"{spec.num_heads} heads and {spec.num_kv_heads} KV heads evenly; "
            f"it takes {', '.join(map(str, spec.rank_counts))}"
        )
    return msgspec.structs.replace(spec, quantisation=_quantisation(spec, config))


def _quantisation(spec: ModelSpec, config: Config) -> Quantisation | None:
    stored, wanted = spec.quantisation, config.quantization
    if not wanted or (stored and stored.method == wanted):
        return stored
    if wanted == "fp8" and not stored:
        return Quantisation("fp8", on_load=True)
    if wanted == "w4afp8" and spec.experts and config.dummy_weight:
        return Quantisation("w4afp8")
    found = stored.method if stored else "not quantised"
    raise StartupError(f"--quantization {wanted} does not match the checkpoint, which is {found}")


def _eos_ids(settings: dict[str, Any], file_name: str, vocab_size: int) -> frozenset[int]:
    try:
        given = msgspec.convert(settings, _Ending, strict=False).eos_token_id
    except msgspec.ValidationError as error:
        raise StartupError(f"{file_name}: {error}") from None
    tokens = given if isinstance(given, list) else [given]
    return frozenset(token for token in tokens if token is not None and 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    try:
        given = msgspec.structs.asdict(msgspec.convert(generation, _SamplingDefaults, strict=False))
        defaults = {key: value for key, value in given.items() if value is not None}
        SamplingParams(**defaults)
    except (msgspec.ValidationError, RequestError) as error:
        raise StartupError(f"generation_config.json: {error}") from None
    return defaults
