"""Resolves --model-path to a validated `Checkpoint`, so that errors come before any weights are loaded."""

from pathlib import Path
from typing import Any

import msgspec

from minisgl.checkpoint.draft_checkpoint import blaming_the_draft, check_tokens, draft_config, matched
from minisgl.checkpoint.file_choice import (
    chosen_weights,
    config_file,
    require_mistral_common,
    require_tiktoken_code,
    tokenizer_file,
    tokenizer_files,
)
from minisgl.checkpoint.folder import (
    CONFIG,
    CONSOLIDATED,
    GENERATION,
    MODELOPT_CONFIG,
    PARAMS,
    TEKKEN,
    TIKTOKEN,
    has_any_weights,
    read_json,
    read_optional_json,
    weight_index,
)
from minisgl.checkpoint.generation_config import generation_settings, sampling_defaults
from minisgl.checkpoint.hubs.fetching import (
    can_start,
    fetch_config,
    fetch_model,
    has_tokenizer,
    local_folder,
    source_of,
)
from minisgl.checkpoint.identity import identify
from minisgl.checkpoint.mistral_format import for_consolidated_weights, spec_of_params
from minisgl.checkpoint.overrides import with_overrides
from minisgl.checkpoint.pooling_files import as_causal_lm, with_pooling
from minisgl.checkpoint.separate_tokenizer import separate_tokenizer
from minisgl.checkpoint.vision_files import chosen_vision
from minisgl.checkpoint.weights.quantisation_choice import chosen_quantisation, with_older_files
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.models.drafters.config import eagle3_spec, is_drafter, mtp_spec
from minisgl.models.encoders.config import encoder_spec, is_encoder
from minisgl.models.families import model_spec
from minisgl.models.quantisation_configs.modelopt import with_modelopt_file
from minisgl.models.wrapped_config import unwrapped


class _EosConfig(msgspec.Struct):
    eos_token_id: int | list[int | None] | None = None


def open_checkpoint(config: Config) -> Checkpoint:
    """Find or download the model and any draft model, and validate their files. Raises StartupError."""
    checkpoint, draft = _opened(config), None
    refuse_drafter(checkpoint.spec)
    if config.speculative_algorithm == "mtp":
        draft = msgspec.structs.replace(checkpoint, spec=mtp_spec(checkpoint.spec))
    elif of_draft := draft_config(config, checkpoint):
        with blaming_the_draft():
            spec = read_spec(of_draft)
        spec = matched(spec, checkpoint.spec, config.speculative_algorithm)  # before any weights are fetched
        with blaming_the_draft():
            draft = _opened(of_draft)
        if spec.drafter:
            draft = msgspec.structs.replace(draft, spec=spec)
        else:
            check_tokens(checkpoint, draft)
    return msgspec.structs.replace(checkpoint, draft=draft)


def refuse_drafter(spec: ModelSpec) -> None:
    if spec.drafter:
        raise StartupError(
            "--model-path is a drafter; give it as --speculative-draft-model-path, beside its model"
        )


def _opened(config: Config) -> Checkpoint:
    return _with_weights(local_folder(config) or fetch_model(config, _read_settings), config)


def read_spec(config: Config) -> ModelSpec:
    """Return the model's architecture from its config file alone, without fetching weights or a tokenizer."""
    folder = local_folder(config) or fetch_config(config)
    return _runnable_spec(config_file(folder, config), config)


def find_on_disk(config: Config) -> Checkpoint | None:
    """Return the checkpoint, without any draft model, if its files are already on disk. Downloads no weights.

    The files that are there are validated as at start-up. Returns None for an incomplete hub cache, which a
    start would complete, and for a local folder that has no weights at all.
    """
    local = local_folder(config)
    if not (folder := local or source_of(config).cached_folder()):
        return None
    if can_start(folder, config) or (local and has_any_weights(local)):
        return _with_weights(folder, config)
    if has_tokenizer(folder, config):
        _read_settings(folder, config)
    return None


def _with_weights(folder: Path, config: Config) -> Checkpoint:
    """Read the folder's settings, check that its weight files exist, and record their identities."""
    checkpoint = _read_settings(folder, config)
    weight_set, needed = chosen_weights(folder, config)
    for name in needed:
        if not (folder / name).is_file():
            raise StartupError(f"{folder / name} is missing; the weights must be there, as safetensors")
    spec = for_consolidated_weights(checkpoint.spec) if weight_set == CONSOLIDATED else checkpoint.spec
    index = weight_index(folder, weight_set) if needed else None
    identities = identify(checkpoint.folder, [*needed, index] if index else needed)
    return msgspec.structs.replace(
        checkpoint, spec=spec, weight_files=tuple(needed), weight_index=index, identities=identities
    )


def _read_settings(folder: Path, config: Config) -> Checkpoint:
    """Build a `Checkpoint` without weights, from the config, generation config and tokenizer files."""
    config_path = config_file(folder, config)
    spec = _runnable_spec(config_path, config)
    separate = separate_tokenizer(config)
    if not (tokenizer := tokenizer_file(separate or folder, config)):
        refuse_drafter(spec)  # the likelier mistake, since a drafter has none
        raise StartupError(
            f"{separate or folder} has no tokenizer: none of {', '.join(tokenizer_files(config))}"
        )
    if tokenizer == TEKKEN:
        require_mistral_common()
    elif tokenizer == TIKTOKEN:
        require_tiktoken_code(separate or folder, config)

    generation, settings = generation_settings(folder, config), _read_config(config_path, config)
    return Checkpoint(
        folder=str(folder.absolute()),
        spec=spec,
        weight_files=(),
        eos_ids=_eos_ids(settings, config_path.name, spec.vocab_size)
        | _eos_ids(unwrapped(settings), config_path.name, spec.vocab_size)
        | _eos_ids(generation, GENERATION, spec.vocab_size),
        sampling_defaults=sampling_defaults(generation, config),
        tokenizer_folder=str(separate.absolute()) if separate else None,
        hf_overrides=config.hf_overrides or {},
        tekken=tokenizer == TEKKEN,
        trust_tokenizer_code=config.trust_remote_code,
    )


def _read_config(file: Path, config: Config) -> dict[str, Any]:
    """Read the model's config file, and apply --hf-overrides."""
    if config.hf_overrides and file.name == PARAMS:
        raise StartupError(f"--hf-overrides changes {CONFIG}, but this model is read from {file}")
    return with_overrides(read_json(file), config.hf_overrides or {})


def _runnable_spec(file: Path, config: Config) -> ModelSpec:
    """Read the model's architecture, and check it against --tensor-parallel-size and --quantization."""
    settings = _read_config(file, config)
    if is_encoder(settings):
        return with_pooling(encoder_spec(settings), settings, file.parent, config)
    if file.name == PARAMS:
        spec = spec_of_params(settings)
    elif is_drafter(settings):
        spec = eagle3_spec(settings)
    else:
        settings = as_causal_lm(with_older_files(settings, file.parent), file.parent, config)
        spec = model_spec(with_modelopt_file(settings, read_optional_json(file.with_name(MODELOPT_CONFIG))))
    if config.tensor_parallel_size not in spec.rank_counts:
        heads = ", or its ".join(f"{q} heads and {kv} KV heads" for q, kv in spec.head_counts)
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} does not divide this model's "
            f"{heads} evenly; it takes {', '.join(map(str, spec.rank_counts))}"
        )
    spec = with_pooling(spec, settings, file.parent, config)
    vision = None if spec.pooling else chosen_vision(settings, spec, file.parent, config)
    return msgspec.structs.replace(spec, quantisation=chosen_quantisation(spec, config), vision=vision)


def _eos_ids(settings: dict[str, Any], file_name: str, vocab_size: int) -> frozenset[int]:
    try:
        given = msgspec.convert(settings, _EosConfig, strict=False).eos_token_id
    except msgspec.ValidationError as error:
        raise StartupError(f"{file_name}: {error}") from None
    tokens = given if isinstance(given, list) else [given]
    return frozenset(token for token in tokens if token is not None and 0 <= token < vocab_size)
