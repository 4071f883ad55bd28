"""The flags for a draft model or an EAGLE-3 drafter, and the checks that it matches the target model."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minisgl.checkpoint.folder import TEKKEN, TOKENIZER_FILES, read_json
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.models.drafters.config import paired

_FLAG = "--speculative-draft-model-path"


def draft_config(config: Config, target: Checkpoint | None) -> Config | None:
    """Return the `Config` with which to open the draft model, or None if there is none.

    A draft model is replicated on every rank, not sharded, since a small model's heads seldom divide evenly.
    EAGLE-3 is sharded, and has no tokenizer of its own.
    """
    if not config.speculative_draft_model_path:
        return None
    is_eagle = config.speculative_algorithm == "eagle3"
    return dataclasses.replace(
        config,
        model_path=config.speculative_draft_model_path,
        speculative_algorithm=None,
        speculative_draft_model_path=None,
        tensor_parallel_size=config.tensor_parallel_size if is_eagle else 1,
        gpu_ids=None,
        revision=None,
        hf_overrides=None,
        override_generation_config=None,
        tokenizer=(target.tokenizer_folder or target.folder) if target and is_eagle else None,
        tokenizer_revision=None,
        quantization=None,
        language_model_only=True,
        task="generate",
        runner="auto",
        config_format="auto",
        load_format="auto",
        tokenizer_mode="auto",
    )


@contextmanager
def blaming_the_draft() -> Iterator[None]:
    """Prefix start-up errors with the draft model's flag, or they would seem to be about the target model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{_FLAG}: {str(error).removeprefix('--model-path ')}") from None


def matched(draft: ModelSpec, target: ModelSpec, algorithm: str | None) -> ModelSpec:
    """Returns the draft's spec for this target. Raises StartupError if it is of another kind or model."""
    if bool(draft.drafter) != (algorithm == "eagle3"):
        kind, needed = ("an EAGLE-3 drafter", "eagle3") if draft.drafter else ("a whole model", "draft")
        raise StartupError(f"{_FLAG} is {kind}, which needs --speculative-algorithm {needed}")
    if draft.vocab_size != target.vocab_size:
        raise StartupError(
            f"{_FLAG} has a vocabulary of {draft.vocab_size} tokens, and the model one of {target.vocab_size}"
        )
    with blaming_the_draft():
        return paired(draft, target) if draft.drafter else draft


def check_tokens(target: Checkpoint, draft: Checkpoint) -> None:
    """Raise StartupError unless both models have the same vocabulary."""
    for name in (*TOKENIZER_FILES, TEKKEN):
        paths = [Path(one.tokenizer_folder or one.folder, name) for one in (target, draft)]
        if all(path.exists() for path in paths):
            if _tokens(paths[0]) != _tokens(paths[1]):
                raise StartupError(f"{_FLAG} has another vocabulary than the model: see their {name}")
            return
    raise StartupError(f"{_FLAG} must have the model's tokenizer, but they have no such file in common")


def _tokens(path: Path) -> Any:
    if path.suffix != ".json":
        return path.read_bytes()
    content = read_json(path)
    model = content.get("model")
    return model.get("vocab") if isinstance(model, dict) else content
