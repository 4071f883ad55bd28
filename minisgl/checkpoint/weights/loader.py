"""Fills a decoder's parameters, from safetensors files or at random."""

import functools
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from msgspec.structs import replace

from minisgl.checkpoint.formats.selection import checked_format, format_of
from minisgl.checkpoint.identity import check_unchanged
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.console import progress
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.weight_format import Floats, Piece, WeightFormat
from minisgl.layers.weights import Runtime, pieces_of, weights_of, write_weight
from minisgl.models.decoder import EMBEDDING, HEAD, Model

logger = logging.getLogger(__name__)

# We work out rope's frequencies and the activations' scales. Only an FP8 cache reads the KV scales.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale", "output_scale", "qscale_act")
_NEEDLESS = ("inv_freq", *_ACTIVATION_SCALES, "q_scale", "k_scale", "v_scale", "kv_scale")
_WEIGHTS = (".weight", ".qweight", ".weight_packed")


def fit_to_files(spec: ModelSpec, files: WeightFiles, group: Group) -> ModelSpec:
    """Decide what only the tensors can tell. A head that differs from the embedding is not tied to it."""
    if spec.drafter:
        return _fit_drafter(spec, files)
    if spec.tied_embeddings and format_of(Piece(HEAD, (spec.vocab_size, spec.hidden_size)), spec, files):
        return replace(spec, tied_embeddings=False)  # the head alone is quantised
    if spec.tied_embeddings and files.dtype_of(HEAD) and files.dtype_of(EMBEDDING):
        rows = Piece(HEAD, (spec.vocab_size,), group.shard(spec.vocab_size)).held
        same = torch.equal(files.read(HEAD, rows), files.read(EMBEDDING, rows))
        return replace(spec, tied_embeddings=bool(group.all_reduce_min(int(same))))
    return spec


def _fit_drafter(spec: ModelSpec, files: WeightFiles) -> ModelSpec:
    """EAGLE-3's files may have an embedding, and the original ones call the first layer "midlayer"."""
    if not spec.drafter or spec.drafter.kind != "eagle3":
        return spec
    if any(name.startswith("midlayer.") for name in files.headers):
        files.renames += (("layers.0.", "midlayer."),)
    own_embedding = "embed_tokens.weight" in files.headers
    if not own_embedding and spec.hidden_size != spec.drafter.target_size:
        raise StartupError("the drafter lacks embed_tokens.weight, and the model's has another width")
    draft_token_ids(spec, files)
    return replace(spec, drafter=replace(spec.drafter, own_embedding=own_embedding))


def draft_token_ids(spec: ModelSpec, files: WeightFiles | None) -> torch.Tensor:
    """The token that each row of EAGLE-3's head scores. `d2t` has its distance from the row's number."""
    assert spec.drafter
    ids = torch.arange(size := spec.drafter.head_size)
    if files and (size != spec.vocab_size or files.dtype_of("d2t")):
        files.require("d2t", ("I64", "I32"), (size,), "integers")
        ids += files.read("d2t")
    if ids.min() < 0 or ids.max() >= spec.vocab_size:
        raise StartupError(f"the drafter's d2t leads beyond the model's {spec.vocab_size} tokens")
    return ids


def check_weights(model: Model, files: WeightFiles) -> None:
    """Refuse files whose tensors don't fit the model, which may be on the meta device."""
    unused = check_pieces(pieces_of(model), files)
    if not model.embedding.group.rank:  # only the first rank holds every bias
        _check_leftovers(unused, files)
    files.release()


def check_pieces(pieces: Iterable[Piece], files: WeightFiles) -> list[str]:
    """Refuse tensors that don't fit these pieces. Returns the other tensors' names, but for needless ones."""
    used = {files.stored_name(HEAD)}  # a tied head may be stored all the same
    for piece in pieces:
        for tensor in checked_format(piece, files).stored_tensors(piece):
            used.add(files.stored_name(tensor.name))
            if tensor.accepts and files.dtype_of(tensor.name) and not tensor.accepts(files.read(tensor.name)):
                raise StartupError(f"{files.stored_name(tensor.name)} must hold {tensor.described}")
    unused = sorted(name for name in files.headers.keys() - used if name.rpartition(".")[2] not in _NEEDLESS)
    return [name for name in unused if not _is_idle_bias(name, files)]


def _check_leftovers(unused: list[str], files: WeightFiles) -> None:
    """Refuse an unused tensor of a module that we load. Warn of whole modules that we don't expect."""
    modules = {name.rpartition(".")[0] for name in files.headers.keys() - unused if name.endswith(_WEIGHTS)}
    for name in unused:
        if name.rpartition(".")[0] in modules:
            raise StartupError(f"{files.paths[name]} has {name}, but the config's network has no use for it")
    skipped = [f".{module}." for module in files.checkpoint.spec.skipped_modules]
    if unused := [name for name in unused if not any(module in f".{name}." for module in skipped)]:
        logger.warning(
            "Leaving out %d tensors that the config's network lacks, from %s to %s",
            len(unused),
            unused[0],
            unused[-1],
        )


def _is_idle_bias(stored_name: str, files: WeightFiles) -> bool:
    """Whether this is one of the biases of zeros that AutoGPTQ gives to every layer that it packs."""
    module, _, end = stored_name.rpartition(".")
    return end == "bias" and f"{module}.qweight" in files.headers and not files.read_stored(stored_name).any()


def report_widened(model: Model, runtime: Runtime) -> None:
    """Warn of linear layers and experts that are stored quantised and will be held as floats, and say why."""
    widened: defaultdict[str, list[str]] = defaultdict(list)
    for weight in weights_of(model):
        if runtime.format_of and isinstance(weight.format, Floats):
            formats = set(map(runtime.format_of, weight.pieces))
            if len(formats) > 1:
                reason = "they share a GEMM with matrices in another format"
            elif not weight.pieces[0].quantisable:
                continue  # such as a router, which is always floats
            elif runtime.quantised_format(*weight.pieces):
                reason = "this device has no quick GEMM for them"
            else:
                reason = "the kernels can't take their shape on this rank"
            if names := {piece.module: None for piece in weight.pieces if runtime.format_of(piece)}:
                widened[reason] += names
    for reason, modules in widened.items():
        logger.warning(
            "Widening %d quantised matrices, such as %s, to floats: %s", len(modules), modules[0], reason
        )


def load_weights(model: torch.nn.Module, files: WeightFiles) -> None:
    """Copy this rank's shards from the files into the model's weights, in place."""
    for weight in progress(weights_of(model), "Loading weights"):
        write_weight(weight, functools.partial(load_piece, files))
    files.release()
    check_unchanged(files.checkpoint)  # a file may have been overwritten while it was mapped


def load_piece(files: WeightFiles, piece: Piece, held: WeightFormat[Any], into: Any) -> None:
    if isinstance(held, Floats):
        checked_format(piece, files).load_as_floats(piece, files.read, into)
    else:
        held.load(piece, files.read, into)


def fill_at_random(model: torch.nn.Module, device: torch.device) -> None:
    """Make dummy weights, scaled so that activations stay near 1 in every layer, as real ones do."""
    generator = torch.Generator(device)

    def randomise(piece: Piece, held: WeightFormat[Any], into: Any) -> None:
        # Ranks that hold the same shard must draw the same numbers.
        generator.manual_seed(zlib.crc32(f"{piece.name} {piece.held}".encode()))
        held.randomise(into, *_mean_and_std(piece), generator)

    for weight in weights_of(model):
        write_weight(weight, randomise)


def _mean_and_std(piece: Piece) -> tuple[float, float]:
    if len(piece.shape) > 1:
        return 0, piece.shape[-1] ** -0.5
    return (0 if piece.name.endswith("bias") else 1), 0.02
