"""Fills a decoder's parameters, from safetensors files or at random."""

import zlib
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from minisgl.console import progress
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.weights import Piece, pieces_of
from minisgl.models.decoder import EMBEDDING, HEAD

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


class WeightFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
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

    def spec(self, group: Group) -> ModelSpec:
        """As in transformers, a stored head that differs from the embedding wins over the config's tie."""
        spec = self.checkpoint.spec
        if spec.tied_embeddings and HEAD in self.paths and EMBEDDING in self.paths:
            rows = Piece(HEAD, (spec.vocab_size,), group.share(spec.vocab_size)).held
            same = torch.equal(self._read(HEAD, rows), self._read(EMBEDDING, rows))
            return replace(spec, tied_embeddings=bool(group.smallest(int(same))))
        return spec

    def check(self, model: torch.nn.Module) -> None:
        """Compare the headers with the model, which may be on the meta device."""
        for piece, _ in pieces_of(model):
            if piece.name not in self.headers:
                raise StartupError(
                    f"the checkpoint in {self.checkpoint.folder} lacks the tensor {piece.name}"
                )
            dtype, shape = self.headers[piece.name]
            if shape != piece.shape or dtype not in _FLOAT_TYPES:
                raise StartupError(
                    f"{piece.name} in {self.paths[piece.name]} is {dtype} {list(shape)}, "
                    f"but config.json calls for floats of shape {list(piece.shape)}"
                )

    def load(self, model: torch.nn.Module) -> None:
        for piece, target in progress(list(pieces_of(model)), "Loading weights"):
            target.copy_(self._read(piece.name, piece.held))

    def _read(self, name: str, part: tuple[slice, ...]) -> torch.Tensor:
        # Opened for each tensor: a file that stayed mapped would count twice in resident memory.
        with safe_open(self.paths[name], "pt") as file:
            return file.get_slice(name)[part]


def fill_at_random(model: torch.nn.Module, device: torch.device) -> None:
    """Scaled so that activations stay near 1 at any depth, as they would with real weights."""
    generator = torch.Generator(device)
    for piece, target in pieces_of(model):
        # Ranks that hold the same part of a tensor must draw the same numbers.
        generator.manual_seed(zlib.crc32(f"{piece.name} {piece.held}".encode()))
        target.normal_(*_mean_and_spread(piece), generator=generator)


def _mean_and_spread(piece: Piece) -> tuple[float, float]:
    if len(piece.shape) > 1:
        return 0, piece.shape[-1] ** -0.5
    return (0 if piece.name.endswith("bias") else 1), 0.02
