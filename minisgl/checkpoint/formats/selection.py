"""Finds each matrix's format. The stored tensors decide where there are files, since skip lists mislead."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from minisgl.checkpoint.formats import awq, block_fp8, fp4, gptq, packed_int4, w4afp8
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.core.quantisation import Quantisation, Scheme
from minisgl.layers.weight_format import FLOAT_TYPES, FLOATS, Piece, WeightFormat

FORMATS: Mapping[str, Callable[[Scheme], WeightFormat[Any]]] = MappingProxyType(
    {
        "awq": awq.Awq,
        "gptq": lambda scheme: gptq.Gptq(scheme, zero_offset=1),
        "gptq_v2": gptq.Gptq,
        "packed_int4": packed_int4.PackedInt4,
        "modelopt_nvfp4": fp4.ModelOptNvfp4,
        "packed_nvfp4": fp4.PackedNvfp4,
        "packed_mxfp4": fp4.PackedMxfp4,
        "scaled_fp8": lambda scheme: block_fp8.BlockFp8(scheme.block, "_scale"),
        "block_fp8": lambda scheme: block_fp8.BlockFp8(scheme.block),
        "online_fp8": lambda scheme: block_fp8.OnlineFp8(scheme.block),
        "w4afp8": w4afp8.SignedInt4,
    }
)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")


def format_of(piece: Piece, spec: ModelSpec, files: WeightFiles | None) -> WeightFormat[Any] | None:
    """Find the quantised format of a piece, or None if it is floats."""
    if not (quantisation := spec.quantisation) or len(piece.shape) != 2:
        return None
    if files and not quantisation.on_load:
        return _stored_format(piece, quantisation, files)
    scheme = quantisation.scheme_of(spec.stored_name(piece.module)) if piece.quantisable else None
    return _format(scheme) if scheme else None


def checked_format(piece: Piece, files: WeightFiles) -> WeightFormat[Any]:
    """Find the format that a piece is stored in, and refuse files whose tensors don't fit it."""
    format = format_of(piece, files.checkpoint.spec, files) or FLOATS
    for tensor in format.stored_tensors(piece):
        if not tensor.optional or files.dtype_of(tensor.name):
            files.require(tensor.name, tensor.dtypes, tensor.shape, tensor.described)
    if files.dtype_of(piece.name) in FLOAT_TYPES and any(
        files.dtype_of(piece.name + suffix) for suffix in _SCALE_SUFFIXES
    ):
        raise StartupError(f"{files.stored_name(piece.name)} holds floats, and yet has a scale beside it")
    return format


def _stored_format(piece: Piece, quantisation: Quantisation, files: WeightFiles) -> WeightFormat[Any] | None:
    """Of the formats that the config allows a piece, find the one whose tensors the files have."""
    if files.dtype_of(piece.name) in FLOAT_TYPES:
        return None
    module, misfit = files.stored_name(piece.module), None
    for candidate in quantisation.candidates(module):
        values, *others = (format := _format(candidate)).stored_tensors(piece)
        if files.dtype_of(values.name) in values.dtypes:
            fits = all(one.optional or files.fits(one.name, one.dtypes, one.shape) for one in others)
            if fits or not candidate.symmetric:  # without its zero points it must not pass for another
                return format
            misfit = misfit or format
    if misfit:
        return misfit
    scheme = quantisation.scheme_of(module) if piece.quantisable else None
    return _format(scheme) if scheme else None  # for the error to name what is missing


def _format(scheme: Scheme) -> WeightFormat[Any]:
    return FORMATS[scheme.format](scheme)
