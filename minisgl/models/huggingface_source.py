"""Fetches a model from the Hugging Face hub, or finds it in the hub's cache."""

from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.models.folder import CONFIG, PARAMS

_ANSWER_SECONDS = 10


def cached_folder(model_id: str) -> Path | None:
    """The last download of the model, which may be incomplete."""
    try:
        configs = [try_to_load_from_cache(model_id, name) for name in (CONFIG, PARAMS)]
    except HFValidationError:
        raise StartupError(f"--model-path {model_id!r} is neither a folder nor a hub id") from None
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def download(model_id: str, patterns: list[str]) -> Path:
    try:
        # The download would retry for minutes, or fall back on a partial cache; this asks once.
        HfApi().model_info(model_id, timeout=_ANSWER_SECONDS)
        return Path(snapshot_download(model_id, allow_patterns=patterns))
    except GatedRepoError:
        reason = "it is gated: accept its terms on the hub, and run `hf auth login`"
    except RepositoryNotFoundError:
        reason = "the hub has no such model (a private one needs `hf auth login`)"
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        reason = f"fetching it from the hub failed: {one_line(error)}"
    raise StartupError(f"--model-path {model_id!r} is not a folder or a cached model, and {reason}")
