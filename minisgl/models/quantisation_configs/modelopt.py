"""NVIDIA's ModelOpt. It writes its settings in config.json, in hf_quant_config.json, or in both."""

import re
from types import MappingProxyType

import msgspec

from minisgl.core import StartupError
from minisgl.core.quantisation import BY_CHANNEL, BY_TENSOR, Quantisation, Scheme, Target
from minisgl.models.hf_config import HFConfig
from minisgl.models.quantisation_configs.settings import Settings, require, unconverted
from minisgl.models.wrapped_config import unwrapped

_MIXED = "MIXED_PRECISION"
_NVFP4 = Scheme("modelopt_nvfp4", (1, 16))
_SCHEMES = MappingProxyType(
    {
        "FP8": Scheme("scaled_fp8", BY_TENSOR),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("scaled_fp8", BY_CHANNEL),
        "NVFP4": _NVFP4,
        "W4A16_NVFP4": _NVFP4,
    }
)


class _Layer(msgspec.Struct):
    quant_algo: str | None
    group_size: int | None = None
    pre_quant_scale: bool | None = False


class _Config(_Layer):
    quantized_layers: dict[str, _Layer] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None  # config.json's name for `exclude_modules`


def with_modelopt_file(config: HFConfig, file: Settings) -> HFConfig:
    """Add what hf_quant_config.json says to a config's `quantization_config`, whose own keys count first."""
    given, stored = _flat(unwrapped(config).get("quantization_config") or {}), _flat(file)
    if not isinstance(given, dict) or not str(given.get("quant_method", "modelopt")).startswith("modelopt"):
        return config
    if not (given.get("quant_algo") or stored.get("quant_algo")):
        return config
    return config | {"quantization_config": stored | given | {"quant_method": "modelopt"}}


def modelopt(settings: Settings) -> Quantisation:
    """A name in `quantized_layers` stands for a module and all within it, such as a layer's experts."""
    given = msgspec.convert(settings, _Config, strict=False)
    head, *listed = unconverted({"ignored_layers": (given.exclude_modules or []) + (given.ignore or [])})
    if str(given.quant_algo).upper() != _MIXED:
        return Quantisation("modelopt", _scheme(given), ignore=tuple(listed or [head]))
    if not given.quantized_layers:
        raise StartupError(f"quantization_config: {_MIXED} needs quantized_layers, which is missing or empty")
    patterns: dict[Scheme, list[str]] = {}
    for name, layer in given.quantized_layers.items():
        if scheme := _scheme(layer):
            patterns.setdefault(scheme, []).append(rf"{re.escape(name)}(?:\.|$)")
    targets = tuple(Target(tuple(names), scheme) for scheme, names in patterns.items())
    return Quantisation("modelopt", None, targets, tuple(listed))


def _flat(settings: Settings) -> Settings:
    """Older versions nest their settings under `quantization`."""
    nested = settings.get("quantization") if isinstance(settings, dict) else None
    return settings | nested if isinstance(nested, dict) else settings


def _scheme(layer: _Layer) -> Scheme | None:
    if layer.quant_algo is None:  # only the KV cache is quantised
        return None
    require("ModelOpt's quant_algo", algorithm := layer.quant_algo.upper(), *_SCHEMES)
    require("pre_quant_scale", layer.pre_quant_scale, None, False)
    if (scheme := _SCHEMES[algorithm]) == _NVFP4:
        require("group_size", layer.group_size, None, scheme.block[1])
    return scheme
