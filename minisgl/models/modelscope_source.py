"""Fetches a model from ModelScope, or finds it in ModelScope's cache."""

import importlib
import re
from pathlib import Path
from types import ModuleType

from minisgl.core import StartupError
from minisgl.core.errors import one_line

_ANSWER_SECONDS = 10
# The package takes anything with a slash, and would look for "../x" outside its cache.
_MODEL_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def cached_folder(model_id: str) -> Path | None:
    """The last download of the model, which may be incomplete."""
    if not _MODEL_ID.fullmatch(model_id):
        raise StartupError(f"--model-path {model_id!r} is neither a folder nor a ModelScope id (owner/name)")
    errors = _module("errors")
    try:
        return Path(_module("snapshot_download").snapshot_download(model_id, local_files_only=True))
    except errors.CacheNotFound:
        return None
    except OSError as error:
        raise StartupError(f"can't read ModelScope's cache: {one_line(error)}") from None


def download(model_id: str, patterns: list[str]) -> Path:
    errors, snapshot_download = _module("errors"), _module("snapshot_download").snapshot_download
    try:
        # The download would retry for minutes, and so would most of this client's calls; this one asks once.
        api = _module("api").HubApi(timeout=_ANSWER_SECONDS, max_retries=0)
        api.get_model_branches_and_tags(model_id)
        return Path(snapshot_download(model_id, allow_patterns=patterns, endpoint=api.endpoint))
    except (errors.AuthenticationError, errors.PermissionDeniedError):
        reason = "ModelScope denies access to it: run `modelscope login` as someone who has it"
    except errors.NotExistError:
        reason = "ModelScope has no such model (a private one needs `modelscope login`)"
    except Exception as error:  # the client lets its HTTP library's errors through
        reason = f"fetching it from ModelScope failed: {one_line(error)}"
    raise StartupError(f"--model-path {model_id!r} is not a folder or a cached model, and {reason}")


def _module(name: str) -> ModuleType:
    """Imported late: the package is optional, and it imports torch."""
    try:
        return importlib.import_module(f"modelscope.hub.{name}")
    except ImportError as error:
        raise StartupError(
            f"--model-source modelscope needs the modelscope package ({one_line(error)}): "
            "pip install 'modelscope>=1.40'"
        ) from None
