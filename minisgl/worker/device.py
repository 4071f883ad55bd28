"""Which device and dtype to use, and how data gets there without the host waiting."""

import numpy as np
import torch
from torch import Tensor

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.layers.weights import Placement


def choose_placement(config: Config, spec: ModelSpec) -> Placement:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} finds no CUDA GPU; use auto or cpu")
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if config.dtype != "auto":
        return Placement(device, getattr(torch, config.dtype))
    if spec.stored_dtype == "bfloat16" and _has_fast_bfloat16(device):
        return Placement(device, torch.bfloat16)
    return Placement(device, torch.float16 if on_gpu else torch.float32)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    # Arm's instructions are fast only through oneDNN, which the macOS builds lack.
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()


def stage(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    """A host copy that the device can fetch later. Lists become int32.

    PyTorch reuses pinned memory only once the copies from it have run, so its allocator is our ring.
    """
    host = torch.from_numpy(np.array(values, dtype=np.int32 if isinstance(values, list) else None))
    return host.pin_memory() if device.type == "cuda" else host


def upload(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)
