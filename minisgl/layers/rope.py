"""Rotary position embedding, and the ways to stretch it over a longer context."""

import math

import torch
from torch import Tensor, nn

from minisgl.core.model_spec import LinearScaling, Llama3Scaling, ProportionalScaling, RopeSpec, YarnScaling
from minisgl.layers.weights import Runtime


class Rope(nn.Module):
    """Computes the cosines and sines of a step's positions, so that no table grows with the context."""

    def __init__(self, spec: RopeSpec, runtime: Runtime, axes: tuple[int, ...] = ()) -> None:
        """`axes` is for M-RoPE, as in `VisionSpec.rope_axes`."""
        super().__init__()
        self.axes = torch.tensor(axes, dtype=torch.int32, device=runtime.device) if axes else None
        exponents = torch.arange(0, spec.size, 2, dtype=torch.float32, device="cpu") / spec.size
        frequencies = 1 / spec.theta**exponents
        if scaling := spec.scaling:
            weights = _interpolation_weights(spec, frequencies)
            frequencies = frequencies / scaling.factor * weights + frequencies * (1 - weights)
        if isinstance(scaling, ProportionalScaling):
            frequencies[int(scaling.partial_rotary_factor * spec.size) // 2 :] = 0
        self.frequencies, self.kernels = frequencies.to(runtime.device), runtime.kernels
        self.scale = _yarn_scale(scaling) if isinstance(scaling, YarnScaling) else 1.0

    def forward(self, positions: Tensor, offsets: Tensor | None = None) -> Tensor:
        """From [tokens] to [tokens, 2, rotary size / 2], in float32. M-RoPE adds an offset for each axis."""
        axes = None if offsets is None else self.axes
        return self.kernels.rope_table(positions, self.frequencies, self.scale, offsets, axes)


def _interpolation_weights(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """How far each frequency is slowed, from 0 to 1. Fast ones order neighbours, so are mostly spared."""
    match spec.scaling:
        case LinearScaling() | ProportionalScaling():
            return torch.ones_like(frequencies)
        case Llama3Scaling(low_freq_factor=low, high_freq_factor=high) as llama3:
            turns = frequencies * llama3.original_max_position_embeddings / math.tau
            return ((high - turns) / max(high - low, 1e-9)).clamp(0, 1)
        case YarnScaling() as yarn:
            # The indices of the frequencies that turn so many times within the original context.
            first, last = (
                len(frequencies)
                * math.log(yarn.original_max_position_embeddings / turns / math.tau, spec.theta)
                for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            if yarn.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, spec.size - 1)
            indices = torch.arange(len(frequencies), device=frequencies.device)
            return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)
    raise AssertionError(spec.scaling)


def _yarn_scale(yarn: YarnScaling) -> float:
    """YaRN sharpens attention to make up for the longer context."""
    if yarn.attention_factor is not None:
        return yarn.attention_factor
    growth = 0.1 * math.log(max(yarn.factor, 1))
    if yarn.mscale and yarn.mscale_all_dim:
        return (1 + growth * yarn.mscale) / (1 + growth * yarn.mscale_all_dim)
    return 1 + growth
