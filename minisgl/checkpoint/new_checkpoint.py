"""Opens a checkpoint whose weights are to replace those of a running model."""

import dataclasses

from msgspec.structs import asdict, replace

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint

# These say how the files are laid out. The tensors' own shapes vouch for a vision tower.
_MAY_DIFFER = ("stored_dtype", "max_positions", "renames", "skipped_modules", "vision")


def open_new_checkpoint(path: str, config: Config, served: Checkpoint) -> Checkpoint:
    """Returns `served` with the weight files at `path`. Raises StartupError if they are of another model."""
    if served.spec.pooling and served.spec.pooling.dense:
        raise StartupError("a model with a Dense module can't be updated from a folder; start it again")
    config = dataclasses.replace(
        config,
        model_path=path,
        revision=None,
        tokenizer=served.tokenizer_folder or served.folder,
        dummy_weight=False,
        load_format="auto" if config.load_format == "dummy" else config.load_format,
        lora_modules=None,
    )
    new = open_checkpoint(config)
    ours, theirs = asdict(served.spec), asdict(new.spec)
    if differing := [key for key in ours if key not in _MAY_DIFFER and ours[key] != theirs[key]]:
        raise StartupError(
            f"{path} is another model than the served one: it differs in {', '.join(differing)}"
        )
    spec = replace(served.spec, renames=new.spec.renames, skipped_modules=new.spec.skipped_modules)
    return replace(new, spec=spec)
