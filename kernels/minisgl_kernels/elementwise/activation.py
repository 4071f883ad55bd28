import torch.nn.functional as F
from torch import Tensor


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    """SwiGLU, over rows that hold the gate and then the up projection."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)
