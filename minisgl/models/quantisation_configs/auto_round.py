"""`quant_method: auto-round`, Intel's AutoRound. Its integers are packed as GPTQ's or as AWQ's."""

import re
from types import MappingProxyType
from typing import Any

import msgspec

from minisgl.core.quantisation import Quantisation, Scheme
from minisgl.models.quantisation_configs.settings import (
    FLOAT_BITS,
    Settings,
    by_module,
    integer_block,
    require,
)

_FORMATS = MappingProxyType(
    {
        "auto_round": "gptq_v2",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:awq": "awq",
    }
)


class _AutoRound(msgspec.Struct):
    packing_format: str
    bits: int
    group_size: Any = 128  # a pair for block FP8, which is refused by its packing_format
    sym: bool = True
    data_type: str = "int"
    act_bits: int | None = None
    rotation_config: Any = None
    spinquant_config: Any = None


def auto_round(settings: Settings) -> Quantisation:
    """`extra_config` maps names, and then regular expressions, to what differs for those modules."""
    extra = msgspec.convert(settings.get("extra_config") or {}, dict[str, Settings])
    names = {key: changes for key, changes in extra.items() if re.fullmatch(r"[\w.]+", key)}
    patterns = {rf"(?:.*\.)?{re.escape(name)}(?:\.|$)": changes for name, changes in names.items()}
    patterns |= {f".*(?:{key})": changes for key, changes in extra.items() if key not in names}
    return by_module("auto-round", settings, _scheme, patterns)


def _scheme(settings: Settings) -> Scheme:
    given = msgspec.convert(settings, _AutoRound, strict=False)
    require("packing_format", given.packing_format, *_FORMATS)
    require("data_type", given.data_type, "int")
    require("bits", given.bits, 4)
    require("act_bits", given.act_bits, None, FLOAT_BITS, 32)
    require("rotation_config", given.rotation_config or None, None)
    require("spinquant_config", given.spinquant_config or None, None)
    format, block = _FORMATS[given.packing_format], integer_block(msgspec.convert(given.group_size, int))
    return Scheme(format, block, given.sym and format != "awq")  # AWQ's files always have zero points
