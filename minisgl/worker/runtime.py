"""Chooses the device, the dtype, the kernels and the weight formats."""

import dataclasses
import functools
import logging
import os

import torch

from minisgl.checkpoint.formats.prepacked import cpu_floats
from minisgl.checkpoint.formats.prepacked_int4 import cpu_format
from minisgl.checkpoint.formats.selection import format_of
from minisgl.checkpoint.weights.kv_scales import read_kv_scales
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.weight_format import FLOATS
from minisgl.layers.weights import Runtime
from minisgl_kernels.card import card_of
from minisgl_kernels.selection import choose_kernels, with_numba

logger = logging.getLogger(__name__)

_AMPERE = (8, 0)
_DRIVER_FILE = "/dev/nvidiactl"
_NO_GPU_ERRORS = ("Found no NVIDIA driver", "No CUDA GPUs are available")  # torch's words


def choose_device(config: Config, spec: ModelSpec, rank: int) -> torch.device:
    if config.device == "cpu" or not torch.cuda.is_available():
        wants_gpu = config.device == "cuda" or (config.device == "auto" and config.gpu_ids)
        if wants_gpu and (fault := _cuda_fault()):
            raise StartupError(fault)
        if config.device == "cuda":
            raise StartupError(f"--device cuda: torch {torch.__version__} finds no CUDA GPU; use auto or cpu")
        if config.gpu_ids:
            raise StartupError("--gpu-ids needs a CUDA GPU; ranks on a CPU need only --tensor-parallel-size")
        return torch.device("cpu")
    # On Ray, the actor has made its GPU the current one.
    if config.executor == "ray" or (config.tensor_parallel_size == 1 and not config.gpu_ids):
        return torch.device("cuda", torch.cuda.current_device())
    if max(config.gpus) >= (count := torch.cuda.device_count()):
        if config.gpu_ids:
            raise StartupError(f"--gpu-ids {config.gpu_ids}: the GPUs here are numbered 0 to {count - 1}")
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} exceeds the number of GPUs, {count}; "
            f"here it takes {', '.join(str(ranks) for ranks in spec.rank_counts if ranks <= count)}"
        )
    return torch.device("cuda", config.gpus[rank])


def _cuda_fault() -> str | None:
    """Say why torch can't use this machine's NVIDIA GPU, or return None if the machine has none."""
    cannot = f"torch {torch.__version__} can't use this machine's GPU"
    if not torch.version.cuda:
        return f"{cannot}: install a CUDA build of torch" if os.path.exists(_DRIVER_FILE) else None
    try:
        torch.cuda.init()  # is_available() gives no reason
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_GPU_ERRORS):
            return f"{cannot}. It needs a working driver for CUDA {torch.version.cuda}: {one_line(error)}"
    return None


def choose_runtime(
    config: Config, spec: ModelSpec, group: Group, files: WeightFiles | None = None
) -> Runtime:
    """Choose the device, dtype, kernels and weight formats. --gpu-memory-gib imagines a card like an H100."""
    imagined = bool(config.gpu_memory_gib)
    device = torch.device("meta") if imagined else choose_device(config, spec, group.rank)
    on_gpu = device.type != "cpu"
    if not on_gpu and config.device == "auto" and (fault := _cuda_fault()):
        logger.warning("RUNNING ON THE CPU, which is far slower (--device cpu hides this warning). %s", fault)
    if config.moe_backend == "fused" and not on_gpu:
        raise StartupError("--moe-backend fused needs a CUDA GPU; on a CPU it takes auto or torch")
    if config.deterministic and on_gpu and config.moe_backend == "torch":
        raise StartupError("--deterministic can't keep its promise with --moe-backend torch on a GPU")
    packs = device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE
    fp8_cache = config.kv_cache_dtype != "auto"
    if fp8_cache and not card_of(device).has_fp8:
        raise StartupError(
            f"--kv-cache-dtype {config.kv_cache_dtype} needs an Ada or Hopper GPU, or a newer one"
        )
    if spec.quantisation and not packs:
        logger.warning("Quantised weights are widened, and save no memory, on a GPU before Ampere")
    dtype = _choose_dtype(config, spec, on_gpu, imagined or _has_fast_bfloat16(device))
    triton = device.type == "cuda"  # an imagined card runs nothing, and the machine may lack Triton
    kernels = choose_kernels(triton, triton and config.moe_backend != "torch", invariant=config.deterministic)
    compiled = not (on_gpu or config.deterministic or config.dry_run)
    if compiled:
        kernels = with_numba(kernels, with_cache=dtype != torch.float16 and not fp8_cache)
    return Runtime(
        device,
        dtype,
        dataclasses.replace(group, sums_in_order=config.deterministic),
        kernels,
        fp8_cache,
        functools.partial(format_of, spec=spec, files=files) if packs else None,
        FLOATS if on_gpu else cpu_floats(dtype, in_panels=compiled),
        linear_format=None if on_gpu else cpu_format,
        kv_scales_of=functools.partial(read_kv_scales, files=files) if fp8_cache and files else None,
    )


def _choose_dtype(config: Config, spec: ModelSpec, on_gpu: bool, has_bfloat16: bool) -> torch.dtype:
    if spec.overflows_float16 and config.dtype == "float16":
        raise StartupError("--dtype float16 overflows in this model's activations; use bfloat16 or float32")
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    stored_quantised = spec.quantisation and not spec.quantisation.on_load
    if not on_gpu and stored_quantised and spec.stored_dtype != "float32":
        return torch.bfloat16  # in float32, each GEMM would widen its weights anew
    if (spec.stored_dtype == "bfloat16" or (spec.quantisation and not spec.stored_dtype)) and has_bfloat16:
        return torch.bfloat16
    if spec.overflows_float16 and on_gpu:
        name = "bfloat16" if has_bfloat16 else "float32"
        logger.warning("Computing in %s, because this model's activations overflow in float16", name)
        return getattr(torch, name)
    return torch.float16 if on_gpu else torch.float32


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    # Arm's instructions are fast only through oneDNN, which the macOS builds lack.
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()
