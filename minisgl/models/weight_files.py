"""A checkpoint's safetensors files, asked by the names that our layers use."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint


class WeightFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder, self.renames = checkpoint.folder, checkpoint.spec.renames
        self.paths: dict[str, Path] = {}
        self.headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        for path in (Path(checkpoint.folder, name) for name in checkpoint.weight_files):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no mapping)
                        stored = file.get_slice(name)
                        self.paths[name] = path
                        self.headers[name] = stored.get_dtype(), tuple(stored.get_shape())
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged or cut short: {one_line(error)}") from None

    def stored_name(self, name: str) -> str:
        for ours, theirs in self.renames:
            name = name.replace(ours, theirs)
        return name

    def dtype_of(self, name: str) -> str | None:
        """As safetensors spells it; None if there is no such tensor."""
        return self.headers.get(self.stored_name(name), (None,))[0]

    def require(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], described: str) -> None:
        name = self.stored_name(name)
        if name not in self.headers:
            raise StartupError(f"the checkpoint in {self.folder} lacks the tensor {name}")
        found_dtype, found_shape = self.headers[name]
        if found_shape != shape or found_dtype not in dtypes:
            raise StartupError(
                f"{name} in {self.paths[name]} is {found_dtype} {list(found_shape)}, "
                f"but the config calls for {described} of shape {list(shape)}"
            )

    def read(self, name: str, part: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        name = self.stored_name(name)
        # Opened for each tensor: a file that stayed mapped would count twice in resident memory.
        with safe_open(self.paths[name], "pt") as file:
            return file.get_slice(name)[part]
