"""From a config.json's `quantization_config` to a `Quantisation`, with a file for each `quant_method`."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType

import msgspec

from minisgl.core import StartupError
from minisgl.core.quantisation import Quantisation, any_of
from minisgl.models.hf_config import HFConfig
from minisgl.models.quantisation_configs import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from minisgl.models.quantisation_configs.settings import Settings

METHODS: Mapping[str, Callable[[Settings], Quantisation]] = MappingProxyType(
    {
        "auto-round": auto_round.auto_round,
        "awq": awq.awq,
        "compressed-tensors": compressed_tensors.compressed_tensors,
        "fbgemm_fp8": fp8.fp8,
        "fp8": fp8.fp8,
        "gptq": gptq.gptq,
        "modelopt": modelopt.modelopt,
        "mxfp4": mxfp4.mxfp4,
        "w4afp8": fp8.w4afp8,
    }
)


def quantisation_of(config: HFConfig) -> Quantisation | None:
    """Read how a checkpoint is quantised, and refuse by name what we can't run."""
    if not (settings := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(settings, dict):
        raise StartupError(f"config.json: quantization_config must be an object; got {settings!r:.40}")
    if (method := str(settings.get("quant_method")).lower()) not in METHODS:
        raise StartupError(
            f"quantization_config has quant_method {settings.get('quant_method')!r}; "
            f"minisgl loads {', '.join(METHODS)}"
        )
    try:
        quantisation = METHODS[method](settings)
        for patterns in (quantisation.ignore, *(target.patterns for target in quantisation.targets)):
            any_of(patterns)
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"quantization_config has a bad value: {error}") from None
    return quantisation
