"""Tensors in memory, read as a checkpoint's files are: by the same names, shards and formats."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor

from minisgl.checkpoint.weights.tensor_layout import wrapper_renames
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import RequestError
from minisgl.core.changes import LoadTensors
from minisgl.core.model_spec import Checkpoint

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_MAX_SERIALISED_BYTES = 2**31
# As safetensors spells them.
_DTYPES = MappingProxyType(
    {
        torch.float64: "F64",
        torch.float32: "F32",
        torch.float16: "F16",
        torch.bfloat16: "BF16",
        torch.float8_e4m3fn: "F8_E4M3",
        torch.int64: "I64",
        torch.int32: "I32",
        torch.int8: "I8",
        torch.uint8: "U8",
    }
)


def tensors_to_load(given: NamedTensors, serialised: bool) -> LoadTensors:
    """Checks what a caller has passed. Workers in other processes need it `serialised`."""
    tensors = dict(given)
    if not tensors or not all(
        isinstance(name, str) and isinstance(one, Tensor) for name, one in tensors.items()
    ):
        raise RequestError("weights must be a folder, or one or more tensors with their names", "weights")
    if empty := next((name for name, one in tensors.items() if one.is_meta), None):
        raise RequestError(f"{empty} is on the meta device, and so has no values", "weights")
    if not serialised:
        return LoadTensors(list(tensors), {name: one.detach() for name, one in tensors.items()})
    if sum(one.nbytes for one in tensors.values()) > _MAX_SERIALISED_BYTES:
        raise RequestError("workers in other processes take 2 GiB at a time; send fewer tensors", "weights")
    copies = {name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()}
    return LoadTensors(list(tensors), safetensors.torch.save(copies))


class TensorFiles(WeightFiles):
    def __init__(self, tensors: Mapping[str, Tensor], like: Checkpoint) -> None:
        self._file = _File(tensors)
        super().__init__(
            replace(like, folder="", weight_files=("the update",), weight_index=None, identities={})
        )
        # A part of a model may lack the embedding, whose name shows a wrapper's prefix.
        embeddings = [re.sub(r"\b(layers|norm)\..*", "embed_tokens.weight", name) for name in tensors]
        self.renames = like.spec.renames + wrapper_renames(embeddings)

    def _open_file(self, path: Path) -> Any:
        return self._file


class _File:
    """What `WeightFiles` uses of `safe_open`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    def keys(self) -> Iterable[str]:
        return self.tensors

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self.tensors[name])


class _Slice:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def get_dtype(self) -> str:
        return _DTYPES.get(self.tensor.dtype, str(self.tensor.dtype))

    def get_shape(self) -> torch.Size:
        return self.tensor.shape

    def __getitem__(self, part: Any) -> Tensor:
        return self.tensor[part]
