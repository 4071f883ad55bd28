"""Checks new weights against a running model, and returns the function that then writes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from minisgl.checkpoint.formats.selection import format_of
from minisgl.checkpoint.weights.loader import (
    check_pieces,
    check_weights,
    fit_to_files,
    load_piece,
    load_weights,
)
from minisgl.checkpoint.weights.tensor_files import TensorFiles
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint
from minisgl.distributed.group import Group
from minisgl.layers.weight_format import FLOAT_TYPES, FLOATS, Floats, Piece, WeightFormat
from minisgl.layers.weights import Matrix, Runtime, Weight, weights_of, write_weight
from minisgl.models.decoder import EMBEDDING, HEAD, Model
from minisgl.worker.model_runner import ModelRunner

Write = Callable[[], None]


def from_checkpoint(runner: ModelRunner, checkpoint: Checkpoint) -> Write:
    """All of the model's weights, and its vision tower's."""
    files, model = WeightFiles(checkpoint), runner.model
    check_weights(model, files)
    if model.spec.tied_embeddings and not fit_to_files(model.spec, files, Group()).tied_embeddings:
        raise StartupError("its lm_head differs from its embedding, and the served model's are tied")
    for weight in weights_of(model):
        _check_format(weight, weight.pieces, runner.setup.runtime, files)
    if runner.images:
        runner.images.check_tower(files)

    def write() -> None:
        load_weights(model, files)
        if runner.images:
            runner.images.load_tower(files)

    return write


def from_tensors(runners: list[ModelRunner], tensors: Mapping[str, Tensor], like: Checkpoint) -> Write:
    """Any of the weights of these models, by the names that the checkpoint's files have for them."""
    files, runtime, given = TensorFiles(tensors, like), runners[0].setup.runtime, set[Piece]()
    weights = []
    for weight in (weight for runner in runners for weight in weights_of(runner.model)):
        if pieces := [piece for piece in weight.pieces if _is_given(piece, runtime, files)]:
            if len(pieces) < len(weight.pieces) and not isinstance(weight.format, Floats):
                absent = next(piece for piece in weight.pieces if piece not in pieces)
                raise StartupError(f"{pieces[0].name} is quantised with {absent.name}; send them together")
            _check_format(weight, pieces, runtime, files)
            weights.append(weight)
            given.update(pieces)
    unused = check_pieces(given, files)
    _check_tied_head(runners[0].model, files)
    if not runtime.group.rank:  # only the first rank holds every bias
        _refuse_unknown(unused, like)

    def write_piece(piece: Piece, held: WeightFormat[Any], into: Any) -> None:
        if piece in given:
            load_piece(files, piece, held, into)

    def write() -> None:
        for weight in weights:
            write_weight(weight, write_piece)

    return write


def _check_tied_head(model: Model, files: WeightFiles) -> None:
    """A tied head is never written, so it must equal the embedding that comes with it, or the one held."""
    if not model.spec.tied_embeddings or files.dtype_of(HEAD) not in FLOAT_TYPES:
        return
    held = model.embedding.weight
    (piece,) = held.pieces
    files.require(HEAD, FLOAT_TYPES, piece.shape, "floats")
    embedding = files.read(EMBEDDING, piece.held) if files.dtype_of(EMBEDDING) else held
    if not torch.equal(files.read(HEAD, piece.held).to(held), embedding.to(held)):
        raise StartupError("lm_head differs from the embedding, and the served model's are tied")


def _is_given(piece: Piece, runtime: Runtime, files: WeightFiles) -> bool:
    stored = (runtime.format_of and runtime.format_of(piece)) or FLOATS
    return bool(files.dtype_of(piece.name) or files.dtype_of(stored.stored_tensors(piece)[0].name))


def _check_format(
    weight: Weight | Matrix, pieces: Sequence[Piece], runtime: Runtime, files: WeightFiles
) -> None:
    """A weight that is held quantised can be filled only from the format that it was first loaded from."""
    if runtime.format_of and not isinstance(weight.format, Floats):
        for piece in pieces:
            if format_of(piece, files.checkpoint.spec, files) != runtime.format_of(piece):
                raise StartupError(f"{piece.name} must be quantised as the served one is")


def _refuse_unknown(names: list[str], checkpoint: Checkpoint) -> None:
    spec = checkpoint.spec
    for name in names:
        skipped = [module for module in spec.skipped_modules if f".{module}." in f".{name}."]
        if not skipped:
            raise StartupError(f"the model has no weight {name}")
        if spec.vision and skipped != ["mtp"]:
            raise StartupError(f"{name} is the vision tower's, which can be updated only from a folder")
