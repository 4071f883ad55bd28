"""Copies data to the device without the host waiting."""

import numpy as np
import torch
from torch import Tensor


def stage(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    """Copy values to pinned host memory, from which the device can fetch them later. Lists become int32.

    PyTorch reuses pinned memory only once the copies from it have run, so we need no ring buffer.
    """
    if isinstance(values, list):  # written straight into pinned memory, which saves a copy in each step
        host = torch.empty(len(values), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        host.numpy()[:] = values
        return host
    host = torch.from_numpy(np.array(values))
    return host.pin_memory() if device.type == "cuda" else host


def upload(values: np.ndarray | list[int], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)
