"""`quant_method: fp8`, and `w4afp8`, which is the same but for routed experts in 4-bit integers."""

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import Count
from minisgl.core.quantisation import BLOCK_FP8, Quantisation, Scheme, Target
from minisgl.models.quantisation_configs.settings import Settings, unconverted


def fp8(settings: Settings) -> Quantisation:
    if not settings.get("weight_block_size"):
        raise StartupError("quantization_config has quant_method fp8 without weight_block_size")
    return Quantisation("fp8", _blocks(settings), ignore=unconverted(settings))


def w4afp8(settings: Settings) -> Quantisation:
    experts = Target((r".*\.experts\.",), Scheme("w4afp8", (1, 128)))
    return Quantisation("w4afp8", _blocks(settings), (experts,), unconverted(settings))


def _blocks(settings: Settings) -> Scheme:
    block = settings.get("weight_block_size") or BLOCK_FP8.block
    return Scheme("block_fp8", msgspec.convert(block, tuple[Count, Count], strict=False))
