"""From --attention-backend to backends that can run here."""

import torch

from minisgl.attention.backend import AttentionBackend
from minisgl.attention.torch_backend import TorchBackend
from minisgl.attention.triton_backend import TritonBackend
from minisgl.core import StartupError


def make_backend(name: str, device: torch.device, page_size: int) -> AttentionBackend:
    if name == "torch" or (name == "auto" and device.type == "cpu"):
        return TorchBackend(page_size)
    if device.type == "cpu":
        raise StartupError(f"--attention-backend {name} needs a CUDA GPU; on a CPU it takes auto or torch")
    return TritonBackend()
