"""`quant_method: fp8` or `fbgemm_fp8`, and `w4afp8`, which has its routed experts in 4-bit integers."""

import msgspec

from minisgl.core.model_spec import Count
from minisgl.core.quantisation import BLOCK_FP8, BY_CHANNEL, BY_TENSOR, Quantisation, Scheme, Target
from minisgl.models.quantisation_configs.settings import Settings, unconverted


def fp8(settings: Settings) -> Quantisation:
    if settings.get("weight_block_size"):
        return Quantisation("fp8", _blocks(settings), ignore=unconverted(settings))
    # The config says no more, so the stored scales tell which of these a matrix has.
    schemes = (
        Scheme(format, block) for format in ("scaled_fp8", "block_fp8") for block in (BY_TENSOR, BY_CHANNEL)
    )
    targets = tuple(Target((".*",), scheme) for scheme in schemes)
    return Quantisation("fp8", None, targets, unconverted(settings))


def w4afp8(settings: Settings) -> Quantisation:
    experts = Target((r".*\.experts\.",), Scheme("w4afp8", (1, 128)))
    return Quantisation("w4afp8", _blocks(settings), (experts,), unconverted(settings))


def _blocks(settings: Settings) -> Scheme:
    block = settings.get("weight_block_size") or BLOCK_FP8.block
    return Scheme("block_fp8", msgspec.convert(block, tuple[Count, Count], strict=False))
