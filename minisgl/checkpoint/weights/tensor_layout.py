"""Finds our layers' tensors where a checkpoint keeps them otherwise: behind a prefix, or in a stack."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from minisgl.layers.weight_format import FLOAT_TYPES

Header = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape

_EMBEDDING = "embed_tokens.weight"
_EXPERT_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_scale_inv)?")
_INTERLEAVED_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_blocks|_scales|_bias)?")
# For each suffix of such a stack: its number of dimensions, and our name for an expert's part of it.
_INTERLEAVED_PARTS = MappingProxyType(
    {
        None: (3, "weight"),
        "_blocks": (4, "weight_packed"),
        "_scales": (3, "weight_scale"),
        "_bias": (2, "bias"),
    }
)


class View(NamedTuple):
    """Some rows of one matrix of a stored stack, which we read as a tensor of its own."""

    stack: str
    matrix: int
    rows: range
    transposed: bool = False  # the stack is [experts, K, N]

    def shape(self, stack_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Find the view's shape. MXFP4's blocks of a row are laid end to end."""
        row = stack_shape[1:2] if self.transposed else stack_shape[2:]
        return (len(self.rows), math.prod(row)) if row else (len(self.rows),)

    def select(self, matrix: Tensor) -> Tensor:
        """Take the view's rows from the stack's matrix."""
        rows = (matrix.T if self.transposed else matrix)[self.rows.start : self.rows.stop : self.rows.step]
        return rows.flatten(1) if rows.dim() > 2 else rows


def wrapper_renames(names: Collection[str]) -> tuple[tuple[str, str], ...]:
    """Find the prefix of a language model that was saved inside a model for images.

    The config does not tell: transformers keeps the prefix when it saves the language model alone.
    """
    embeddings = [name for name in names if name.endswith(_EMBEDDING) and "language_model." in name]
    if not embeddings:
        return ()
    renames = [("model.", min(embeddings, key=len).removesuffix(_EMBEDDING))]
    if any(name.startswith("language_model.lm_head.") for name in names):  # a quantised one has no `weight`
        renames.append(("lm_head", "language_model.lm_head"))
    return tuple(renames)


def expert_views(headers: Mapping[str, Header], block_rows: int) -> Iterator[tuple[str, View]]:
    """Name each expert's matrices in stacks of [experts, N, K], as if they were stored one by one.

    The gate's rows come before the up projection's. FP8 scales are stacked alike, one for `block_rows` rows.
    Qwen3-VL's stacks are [experts, K, N] instead.
    """
    for stack, (_, shape) in headers.items():
        if len(shape) != 3 or not (match := _EXPERT_STACK.fullmatch(stack)):
            continue
        module, projections, scale = match[1], match[2].split("_"), match[3] or ""
        transposed = _is_transposed(module, headers)
        axis = 2 if transposed else 1
        size = shape[axis] // len(projections)
        if scale and len(projections) > 1:
            _, values_shape = headers.get(stack.removesuffix(scale), ("", ()))
            if values_shape[axis : axis + 1] != (shape[axis] * block_rows,) or shape[axis] % 2:
                continue  # a block would span the gate and the up projection, so neither has its scales
        if size * len(projections) == shape[axis]:
            for expert in range(shape[0]):
                for place, projection in enumerate(projections):
                    rows = range(place * size, (place + 1) * size)
                    view = View(stack, expert, rows, transposed)
                    yield f"{module}.{expert}.{projection}_proj.weight{scale}", view


def _is_transposed(module: str, headers: Mapping[str, Header]) -> bool:
    """Whether a layer's two stacks are [experts, H, 2I] and [experts, I, H]. One alone may be square."""
    gate_up, down = (headers.get(f"{module}.{name}_proj", ("", ()))[1] for name in ("gate_up", "down"))
    return len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])


def interleaved_expert_views(headers: Mapping[str, Header]) -> Iterator[tuple[str, View]]:
    """`expert_views` for gpt-oss's stacks, in which the gate has the even rows and the up projection the odd.

    Floats are [experts, K, N], and biases [experts, N]. MXFP4 has blocks [experts, N, K / 32, 16] and scales
    [experts, N, K / 32].
    """
    for stack, (_, shape) in headers.items():
        if not (match := _INTERLEAVED_STACK.fullmatch(stack)):
            continue
        module, projections, transposed = match[1], match[2].split("_"), not match[3]
        dimensions, part = _INTERLEAVED_PARTS[match[3]]
        if len(shape) == dimensions:
            for expert in range(shape[0]):
                for place, projection in enumerate(projections):
                    rows = range(place, shape[2 if transposed else 1], len(projections))
                    yield f"{module}.{expert}.{projection}_proj.{part}", View(stack, expert, rows, transposed)


def why_missing(name: str, headers: Mapping[str, Header]) -> str:
    """Say why a checkpoint with these tensors has none of this name, as the end of a sentence about it."""
    module, first_expert, part = name.partition(".experts.0.")
    stack = re.compile(rf"{re.escape(module)}\.experts\.(\D.*)")
    stacks = {match[1]: headers[match[0]] for match in map(stack.fullmatch, headers) if match}
    if not first_expert or not stacks:
        return f"lacks the tensor {name}"
    found = ", ".join(f"{end} is {dtype} {list(shape)}" for end, (dtype, shape) in sorted(stacks.items()))
    if part.endswith(".bias") or all(dtype in FLOAT_TYPES for dtype, _ in stacks.values()):
        return f"has {module}.experts in stacks, none of which holds their {part}: {found}"
    return (
        f"has {module}.experts in quantised stacks, from which minisgl can't read their {part}: {found}. "
        "Quantised experts must be stored one by one, as stacks of block FP8 with a width of whole blocks, "
        "or as gpt-oss's blocks and scales with quant_method mxfp4"
    )
