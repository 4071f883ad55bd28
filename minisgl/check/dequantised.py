"""Widens a quantised checkpoint's weights to floats, for a reference that can't read their format."""

import itertools
import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minisgl.checkpoint.formats.selection import checked_format
from minisgl.checkpoint.weights.loader import fit_to_files
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.distributed.group import Group
from minisgl.layers.weight_format import FLOATS, Piece, WeightFormat
from minisgl.layers.weights import Runtime, pieces_of
from minisgl.models.decoder import Decoder

_FIRST_EXPERT = re.compile(r"(.+\.experts)\.0\.gate_proj\.weight")


def quantised_matrices(files: WeightFiles) -> dict[Piece, WeightFormat[Any]]:
    """List the whole matrices that the files hold quantised, each with its format."""
    spec = fit_to_files(files.checkpoint.spec, files, Group())
    if not spec.quantisation:
        return {}
    model = Decoder(spec, Runtime(torch.device("meta"), torch.float32))
    whole = {Piece(piece.name, piece.shape) for piece in pieces_of(model) if len(piece.shape) == 2}
    formats = {piece: checked_format(piece, files) for piece in whole}
    return {piece: format for piece, format in formats.items() if format != FLOATS}


class LazyTensor:
    """A tensor that is read when it is indexed, like a safetensors slice, so the host need not hold all."""

    def __init__(self, read: Callable[[], Tensor], lock: threading.Lock) -> None:
        self.read, self.lock = read, lock

    def __getitem__(self, index: Any) -> Tensor:
        with self.lock:  # transformers loads in threads, which share the open files
            return self.read()[index]


def dequantised_state(files: WeightFiles) -> dict[str, LazyTensor]:
    """Return the checkpoint's tensors by their stored names, as if it had been saved in floats."""

    def widened(piece: Piece, format: WeightFormat[Any]) -> Tensor:
        format.load_as_floats(piece, files.read, floats := torch.empty(piece.shape))
        return floats

    matrices = quantised_matrices(files)
    reads: dict[str, Callable[[], Tensor]] = {
        files.stored_name(piece.name): partial(widened, piece, one) for piece, one in matrices.items()
    }
    modules = {name.rpartition(".")[0] for name in reads}
    for name in files.headers:
        module, _, kind = name.rpartition(".")
        if module not in modules or kind == "bias":
            reads[name] = partial(files.read_stored, name)
    if not files.checkpoint.spec.interleaved_experts:
        _stack_experts(reads)
    lock = threading.Lock()
    return {name: LazyTensor(read, lock) for name, read in reads.items()}


def _stack_experts(reads: dict[str, Callable[[], Tensor]]) -> None:
    """Stack each layer's experts as transformers holds them, since for Gemma 4 it reads nothing else."""

    def stacked(experts: list[list[Callable[[], Tensor]]]) -> Tensor:
        return torch.stack([torch.cat([read() for read in expert]) for expert in experts])

    for module in [match[1] for match in map(_FIRST_EXPERT.fullmatch, reads) if match]:
        count = next(
            index for index in itertools.count() if f"{module}.{index}.gate_proj.weight" not in reads
        )
        for stack in ("gate_up", "down"):
            experts = [
                [reads.pop(f"{module}.{index}.{part}_proj.weight") for part in stack.split("_")]
                for index in range(count)
            ]
            reads[f"{module}.{stack}_proj"] = partial(stacked, experts)
