"""Decides how a model is quantised, from config.json, older tools' files and --quantization."""

from pathlib import Path
from types import MappingProxyType

from minisgl.checkpoint.folder import AWQ_CONFIG, GPTQ_CONFIG, read_optional_json
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.core.quantisation import BLOCK_FP8, Quantisation, Scheme
from minisgl.models.hf_config import HFConfig
from minisgl.models.quantisation_configs.fp8 import w4afp8
from minisgl.models.wrapped_config import unwrapped

# Values of --quantization that name formats, of which the checkpoint must have one. Others name a method.
_FORMATS_OF = MappingProxyType(
    {
        "moe_wna16": ("awq", "gptq", "gptq_v2", "packed_int4"),
        "modelopt_fp4": ("modelopt_nvfp4",),
        "modelopt_fp8": ("scaled_fp8",),
        "w8a8_fp8": ("scaled_fp8",),
        "mxfp4": ("packed_mxfp4",),
    }
)


def with_older_files(settings: HFConfig, folder: Path) -> HFConfig:
    """Give a config without a `quantization_config` the one that older AWQ and GPTQ tools keep beside it."""
    if not unwrapped(settings).get("quantization_config"):
        for name in (GPTQ_CONFIG, AWQ_CONFIG):
            if stored := read_optional_json(folder / name):
                method = "awq" if stored.keys() & {"w_bit", "zero_point"} else "gptq"
                return settings | {"quantization_config": {"quant_method": method} | stored}
    return settings


def chosen_quantisation(spec: ModelSpec, config: Config) -> Quantisation | None:
    """Reconcile --quantization with the quantisation that the checkpoint is stored in."""
    stored, wanted = spec.quantisation, config.quantization
    formats = sorted({scheme.format for scheme in stored.schemes}) if stored else []
    if not wanted or (stored and stored.method == wanted) or set(formats) & set(_FORMATS_OF.get(wanted, ())):
        return stored
    if wanted == "fp8" and not stored:
        return Quantisation("fp8", Scheme("online_fp8", BLOCK_FP8.block), on_load=True)
    if wanted == "w4afp8" and spec.has_experts and config.dummy_weight:
        return w4afp8({})
    found = stored.method if stored else "not quantised"
    details = f" ({', '.join(formats)})" if wanted in _FORMATS_OF and formats else ""
    raise StartupError(f"--quantization {wanted} does not match the checkpoint, which is {found}{details}")
