"""`quant_method: awq`, as AutoAWQ and its successors write it."""

import msgspec

from minisgl.core.quantisation import Quantisation, Scheme
from minisgl.models.quantisation_configs.settings import Settings, by_module, dynamic, integer_block, require


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # transformers' newer name for `version`
    backend: str | None = None


def awq(settings: Settings) -> Quantisation:
    return by_module("awq", settings, _scheme, dynamic(settings))


def _scheme(settings: Settings) -> Scheme:
    older = {
        new: settings[old]
        for old, new in [("w_bit", "bits"), ("q_group_size", "group_size")]
        if old in settings
    }
    given = msgspec.convert(older | settings, _Awq, strict=False)
    require("bits", given.bits, 4)
    for key, layout in (("version", given.version), ("format", given.format)):
        require(key, layout and layout.lower(), None, "gemm")
    if given.backend == "llm-awq":  # it packs in another order
        require("backend", given.backend, "autoawq")
    # Files have zero points even with `zero_point: false`.
    return Scheme("awq", integer_block(given.group_size), symmetric=False)
