"""Reads tensors from a checkpoint's safetensors files, by the names that our layers use."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from minisgl.checkpoint.folder import read_weight_map
from minisgl.checkpoint.identity import check_not_modified, check_unchanged
from minisgl.checkpoint.weights.tensor_layout import (
    Header,
    View,
    expert_views,
    interleaved_expert_views,
    why_missing,
    wrapper_renames,
)
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint

# Opening a file parses its header, which may list thousands of experts. But what is read from an open file
# stays resident in memory. So a file is closed after reading this many elements per tensor in its header.
_ELEMENTS_PER_ENTRY = 2**16


class WeightFiles:
    """An index of all tensors in a checkpoint's shards, which opens the files as they are read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        check_unchanged(checkpoint)
        self.checkpoint, self.folder = checkpoint, checkpoint.folder
        self._identities = {Path(self.folder, name): one for name, one in checkpoint.identities.items()}
        copies: defaultdict[str, dict[str, Header]] = defaultdict(dict)  # of each tensor, by shard
        for shard in checkpoint.weight_files:
            with self._open_file(Path(self.folder, shard)) as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    stored = file.get_slice(name)
                    copies[name][shard] = stored.get_dtype(), tuple(stored.get_shape())
        index = Path(self.folder, checkpoint.weight_index or "")
        assigned = read_weight_map(index) if checkpoint.weight_index else {}
        shards, self._ambiguities = {}, {}  # errors are raised only for tensors that are used
        for name, found in copies.items():
            shards[name], self._ambiguities[name] = _shard_of(name, list(found), assigned, index)
        self.paths = {name: Path(self.folder, shard) for name, shard in shards.items()}
        self.headers = {name: copies[name][shard] for name, shard in shards.items()}
        self._entries = Counter(self.paths.values())
        self._open: dict[Path, Any] = {}
        self._elements_read = 0
        self.renames = checkpoint.spec.renames + wrapper_renames(self.headers)
        if checkpoint.spec.returns_states and "embed_tokens.weight" in self.headers:  # saved without a head
            self.renames += (("model.", ""),)
        self._views: dict[str, View] = {}
        self._stored_headers = dict(self.headers)
        self._unstack_experts()

    def _unstack_experts(self) -> None:
        """List each expert's matrices in place of their stack."""
        spec = self.checkpoint.spec
        scheme = spec.quantisation.default if spec.quantisation else None
        if spec.interleaved_experts:
            self._views = dict(interleaved_expert_views(self.headers))
        else:
            self._views = dict(expert_views(self.headers, scheme.block[0] if scheme else 1))
        for name, view in self._views.items():
            stack = view.stack
            twice = f"{self.folder} has both {name} and {stack}" if name in self.headers else ""
            dtype, shape = self.headers[stack]
            self.headers[name], self.paths[name] = (dtype, view.shape(shape)), self.paths[stack]
            self._ambiguities[name] = twice or self._ambiguities[stack]
        for stack in {view.stack for view in self._views.values()}:
            del self.headers[stack]

    def stored_name(self, name: str) -> str:
        """Translate one of our tensor names into the checkpoint's."""
        for ours, theirs in self.renames:
            name = name.replace(ours, theirs)
        return name

    def dtype_of(self, name: str) -> str | None:
        """Return a tensor's safetensors dtype, such as "BF16", or None if there is no such tensor."""
        return self.headers.get(self.stored_name(name), (None,))[0]

    def fits(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> bool:
        """Whether the tensor exists with this shape and one of these dtypes."""
        dtype, found = self.headers.get(self.stored_name(name), ("", ()))
        # Packers store a tensor's one scale as [], [1] or [1, 1], and its channels' as [N] or [N, 1].
        spare = (1,) * (len(found) - len(shape)) if "_scale" in name else ()
        return dtype in dtypes and found == shape + spare

    def require(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], described: str) -> None:
        """Raise StartupError unless the tensor exists with this shape and one of these dtypes.

        `described` names the expected kind of tensor in the error message.
        """
        fits, name = self.fits(name, dtypes, shape), self.stored_name(name)
        if name not in self.headers:
            raise StartupError(f"the checkpoint in {self.folder} {why_missing(name, self._stored_headers)}")
        self._require_unambiguous(name)
        found_dtype, found_shape = self.headers[name]
        if not fits:
            within = f", a part of {self._views[name].stack}" if name in self._views else ""
            raise StartupError(
                f"{name}{within} in {self.paths[name]} is {found_dtype} {list(found_shape)}, "
                f"but the config calls for {described} of shape {list(shape)}"
            )

    def read(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        """Read a tensor, or only its slice `part`."""
        return self.read_stored(self.stored_name(name), part)

    def read_stored(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        """The same as `read`, by the checkpoint's own name."""
        self._require_unambiguous(name)
        if (path := self.paths[name]) not in self._open:
            self._open[path] = self._open_file(path)
        tensor: torch.Tensor
        if view := self._views.get(name):
            tensor = view.select(self._open[path].get_slice(view.stack)[view.matrix])[part]
        else:
            tensor = self._open[path].get_slice(name)[part or ...]
        self._elements_read += math.prod(self.headers[name][1])
        if self._elements_read > _ELEMENTS_PER_ENTRY * self._entries[path]:
            self.release()
        return tensor

    def release(self) -> None:
        """Close the open files. Each is unmapped once no tensor that was read from it is left."""
        self._open.clear()
        self._elements_read = 0

    def _require_unambiguous(self, stored_name: str) -> None:
        if ambiguity := self._ambiguities[stored_name]:
            raise StartupError(ambiguity)

    def _open_file(self, path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is damaged or cut short: {one_line(error)}") from None
        finally:  # check after opening, so that the file can't be replaced between the check and the open
            check_not_modified(path, self._identities[path])


def _shard_of(name: str, holders: list[str], assigned: dict[str, str], index: Path) -> tuple[str, str]:
    """Choose which of the files in `holders` to read a tensor from. The index decides: a copy may be stale.

    Also returns the error to raise if the tensor is used, or "" if the choice is unambiguous.
    """
    if name not in assigned and len(holders) > 1:
        return holders[0], f"{name} is in both {holders[0]} and {holders[1]}, and {index} doesn't list it"
    if (shard := assigned.get(name, holders[0])) not in holders:
        return holders[0], f"{index} assigns {name} to {shard}, but it is in {holders[0]}"
    return shard, ""
