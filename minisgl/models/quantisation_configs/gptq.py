"""`quant_method: gptq`, as AutoGPTQ, GPTQModel and AutoRound write it."""

from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.quantisation import WHOLE, Quantisation, Scheme
from minisgl.models.quantisation_configs.settings import Settings, by_module, dynamic, integer_block, require


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False
    checkpoint_format: str | None = None
    format: str | None = None  # GPTQModel's newer name for `checkpoint_format`
    is_marlin_format: bool | None = False
    pack_dtype: str | None = None
    rotation: Any = None
    adapter: Any = None


def gptq(settings: Settings) -> Quantisation:
    return by_module("gptq", settings, _scheme, dynamic(settings))


def _scheme(settings: Settings) -> Scheme:
    given = msgspec.convert(settings, _Gptq, strict=False)
    require("bits", given.bits, 4)
    require(
        "checkpoint_format", layout := given.checkpoint_format or given.format or "gptq", "gptq", "gptq_v2"
    )
    require("is_marlin_format", given.is_marlin_format, None, False)
    require("pack_dtype", given.pack_dtype, None, "int32")
    require("rotation", given.rotation, None)
    require("adapter", given.adapter, None)
    block = integer_block(given.group_size)
    # With one group to a row, or static groups, act order changes how weights are rounded but not stored.
    if given.desc_act and block[1] != WHOLE and not given.static_groups:
        raise StartupError("quantization_config: act order (desc_act true) is not supported")
    return Scheme(layout, block, given.sym)
