"""`quant_method: compressed-tensors`, as llm-compressor writes it: groups of modules, each with a scheme."""

import re
from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import Count
from minisgl.core.quantisation import BY_CHANNEL, BY_TENSOR, Quantisation, Scheme, Target
from minisgl.models.quantisation_configs.settings import Settings, integer_block, require

_EVERY_LINEAR = "Linear"


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    symmetric: bool = True
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def compressed_tensors(settings: Settings) -> Quantisation:
    """A target is a module's name, a regular expression after `re:`, or a class. They count in that order."""
    given = msgspec.convert(settings, _Config, strict=False)
    require("sparsity_config's format", (given.sparsity_config or {}).get("format"), None, "dense")
    if given.transform_config:
        raise StartupError("quantization_config: transforms (transform_config) are not supported")
    names, expressions, default = [], [], None
    for group in (given.config_groups or {}).values():
        if not group.weights:  # it describes the KV cache, or activations alone
            continue
        scheme = _scheme(group.weights, group.input_activations, group.format or given.format)
        exact = [target for target in group.targets if not target.startswith("re:")]
        names.append(Target(_patterns(exact), scheme))
        expressions.append(Target(_patterns([one for one in group.targets if one not in exact]), scheme))
        default = scheme if _EVERY_LINEAR in exact else default
    targets = tuple(target for target in names + expressions if target.patterns)
    return Quantisation("compressed-tensors", default, targets, _patterns(given.ignore or []))


def _patterns(targets: list[str]) -> tuple[str, ...]:
    return tuple(
        target[3:] if target.startswith("re:") else f"{re.escape(target)}$"
        for target in targets
        if target != _EVERY_LINEAR
    )


def _scheme(weights: _Numbers, activations: _Numbers | None, layout: str | None) -> Scheme:
    if activations and activations.type != "float":
        kind = f"{activations.type}{activations.num_bits}"
        raise StartupError(f"quantization_config: {kind} input_activations are not supported")
    if weights.actorder not in (None, False, "weight", "static"):
        raise StartupError(f"quantization_config: act order (actorder {weights.actorder!r}) is not supported")
    kind = f"{weights.type}{weights.num_bits}"
    require("weights of type", kind, "int4", "float4", "float8")
    by_size = {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
    strategy = weights.strategy or by_size
    if kind == "int4":
        require("format", layout, "pack-quantized")
        require("strategy", strategy, "group", "channel")
        block = integer_block(weights.group_size or 0 if strategy == "group" else -1)
        return Scheme("packed_int4", block, weights.symmetric)
    require("symmetric", weights.symmetric, True)
    if kind == "float4":
        require("format", layout, "nvfp4-pack-quantized", "mxfp4-pack-quantized")
        format, size = ("packed_nvfp4", 16) if layout == "nvfp4-pack-quantized" else ("packed_mxfp4", 32)
        require("group_size", weights.group_size, size)
        return Scheme(format, (1, size))
    require("format", layout, "float-quantized", "naive-quantized")
    blocks = {"tensor": BY_TENSOR, "channel": BY_CHANNEL, "block": weights.block_structure or (128, 128)}
    require("strategy", strategy, *blocks)
    return Scheme("scaled_fp8", blocks[strategy])
