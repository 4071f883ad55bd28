"""Matches an adapter's tensors, as PEFT names them, with the model's modules."""

import re
from collections.abc import Mapping

import safetensors.torch

from minisgl.core import StartupError
from minisgl.core.changes import Adapter
from minisgl.core.errors import one_line
from minisgl.worker.lora.linear import Factors

# The prefix depends on whether the model was wrapped for images when the adapter was trained.
_NAME = re.compile(r"(?:(?:base_model|model|language_model|text_model)\.)*(layers\..*)\.lora_[AB]\.weight")


def read_factors(
    adapter: Adapter, shapes: Mapping[str, tuple[int, ...]], max_rank: int
) -> dict[str, Factors]:
    """`shapes` has [N, K] of each module that can take an adapter. Raises StartupError."""
    try:
        tensors = safetensors.torch.load(adapter.weights)
    except (safetensors.SafetensorError, KeyError) as error:
        raise StartupError(f"its weights are damaged or cut short: {one_line(error)}") from None
    if not tensors:
        raise StartupError("it has no tensors")
    factors = {}
    for name in sorted(tensors):
        if not (match := _NAME.fullmatch(name)) or (module := f"model.{match[1]}") not in shapes:
            raise StartupError(
                f"it has {name}, but adapters go only on this model's attention projections and dense MLPs"
            )
        stem, (n, k) = name.rpartition(".lora_")[0], shapes[module]
        a, b = (tensors.get(f"{stem}.lora_{letter}.weight") for letter in "AB")
        if a is None or b is None:
            raise StartupError(f"it has only one of lora_A and lora_B for {stem}")
        if not (rank := len(a) if a.dim() else 0) or (a.shape, b.shape) != ((rank, k), (n, rank)):
            raise StartupError(
                f"it is for another model: {stem} has A {list(a.shape)} and B {list(b.shape)}, "
                f"and the model's weight is [{n}, {k}]"
            )
        if rank > max_rank:
            raise StartupError(f"its rank of {rank} is above --max-lora-rank {max_rank}")
        if module not in factors:
            factors[module] = (
                a.float(),
                b.float() * _scale(adapter, stem.removeprefix("base_model.model."), rank),
            )
            if not all(one.isfinite().all() for one in factors[module]):
                raise StartupError(f"{stem} holds NaN or infinity")
    return factors


def _scale(adapter: Adapter, module: str, rank: int) -> float:
    overrides = (
        alpha
        for pattern, alpha in adapter.alpha_pattern.items()
        if re.fullmatch(rf"(.*\.)?({pattern})", module)
    )
    return next(overrides, adapter.alpha) / (rank**0.5 if adapter.use_rslora else rank)
