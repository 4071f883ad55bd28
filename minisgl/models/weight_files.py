"""A checkpoint's safetensors files, asked by the names that our layers use."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint

# Each opening parses the file's header, which may list thousands of experts; but what is read from an open
# file stays resident beside our copy. So a file stays open for this many numbers for each tensor that it has.
_NUMBERS_PER_ENTRY = 2**16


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
        self._entries = Counter(self.paths.values())
        self._open: dict[Path, Any] = {}
        self._numbers_read = 0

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
        if (path := self.paths[name]) not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor: torch.Tensor = self._open[path].get_slice(name)[part]
        self._numbers_read += math.prod(self.headers[name][1])
        if self._numbers_read > _NUMBERS_PER_ENTRY * self._entries[path]:
            self.release()
        return tensor

    def release(self) -> None:
        """Unmaps the files, as soon as no tensor that was read from them is left."""
        self._open.clear()
        self._numbers_read = 0
