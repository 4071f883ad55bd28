"""What MTP and EAGLE-3 have in common: a few blocks on a hidden state and the next token's embedding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.mixers.mixer import CacheView
from minisgl.layers.norm import Normed, RMSNorm
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Block, Decoder, Model
from minisgl.models.vision.inputs import ImageInputs


class Drafter(Model):
    """Position t pairs a state with token t + 1, and predicts token t + 2.

    That state comes from the model where it has computed the position, and else from the drafter's own last
    step. States come and go through buffers, so that CUDA graphs can hold a step.
    """

    norm: RMSNorm
    features: Tensor  # [tokens, taps x target_size], which the model fills
    inputs: Tensor  # [tokens, hidden_size]
    outputs: Tensor  # [rows, hidden_size], before the final norm

    def __init__(self, spec: ModelSpec, runtime: Runtime, blocks: Sequence[Block]) -> None:
        super().__init__(spec, runtime, blocks)
        assert spec.drafter
        self.drafter, self.runtime = spec.drafter, runtime
        self.feature_size = len(spec.drafter.taps) * spec.drafter.target_size
        # The buffers, a normed copy of the features, and the two halves of a block's input.
        self.activation_bytes += (3 * self.feature_size + 7 * spec.hidden_size) * runtime.dtype.itemsize

    def attach(self, target: Decoder, max_tokens: int, max_rows: int) -> None:
        """Allocates the buffers, and has the model copy its states into `features` from now on."""
        size, dtype, device = self.spec.hidden_size, self.runtime.dtype, self.runtime.device
        shapes = (max_tokens, self.feature_size), (max_tokens, size), (max_rows, size)
        self.features, self.inputs, self.outputs = (
            torch.zeros(one, dtype=dtype, device=device) for one in shapes
        )
        target.taps = dict(
            zip(self.drafter.taps, self.features.split(self.drafter.target_size, 1), strict=True)
        )

    def borrow(self, name: str, module: torch.nn.Module) -> None:
        """Uses a module of the model's, whose weights are then neither loaded nor counted a second time."""
        self.__dict__[name] = module

    def normed(self, norm: RMSNorm, states: Tensor) -> Tensor:
        return self.kernels.rms_norm(states, *norm(states).norm)

    def read_features(self, count: int) -> None:
        """Sets the first `count` inputs from the model's states."""
        self.inputs[:count] = self._reduce(self.features[:count])

    def read_own(self, states: Tensor) -> None:
        """Sets the first inputs from earlier `outputs`."""
        self.inputs[: len(states)] = self.normed(self.norm, states) if self.drafter.norm_output else states

    def forward(
        self,
        token_ids: Tensor,
        embeddings: Tensor,
        rope_positions: Tensor,
        views: Mapping[int, CacheView[Any]],
        kept: Tensor | None,
        images: ImageInputs,
    ) -> Normed:
        x, last = self._combine(embeddings, self.inputs[: len(embeddings)]), len(self.blocks) - 1
        for layer, (block, rope) in enumerate(zip(self.blocks, self.rope_of_layer, strict=True)):
            x = block(x, self.ropes[rope](rope_positions), views[layer], kept if layer == last else None)
        self.outputs[: len(x)] = x
        return self.norm(x)

    def _reduce(self, features: Tensor) -> Tensor:
        """From the model's states to [tokens, hidden_size]."""
        raise NotImplementedError

    def _combine(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """The first block's input."""
        raise NotImplementedError
