"""`quant_method: mxfp4`, as gpt-oss is published: only the experts are quantised."""

from minisgl.core.quantisation import Quantisation, Scheme, Target
from minisgl.models.quantisation_configs.settings import Settings, unconverted


def mxfp4(settings: Settings) -> Quantisation:
    experts = Target((r".*\.experts\.",), Scheme("packed_mxfp4", (1, 32)))
    return Quantisation("mxfp4", None, (experts,), unconverted(settings))
