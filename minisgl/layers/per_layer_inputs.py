"""The per-layer inputs of Gemma 4 E2B and E4B: a second, short embedding of each token for each layer."""

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.linear import ReplicatedLinear
from minisgl.layers.norm import RMSNorm
from minisgl.layers.vocabulary import Embedding
from minisgl.layers.weights import Runtime
from minisgl_kernels.elementwise.norm import Norm


class PerLayerInputs(nn.Module):
    """Mixes a row of a table with a normed projection of the token's ordinary embedding."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        self.size, self.kernels = spec.per_layer_input_size, runtime.kernels
        width = len(spec.layers) * self.size
        table = replace(spec, hidden_size=width, embedding_factor=self.size**0.5)
        self.table = Embedding("model.embed_tokens_per_layer.weight", table, runtime)
        self.projection = ReplicatedLinear(
            "model.per_layer_model_projection", spec.hidden_size, width, runtime
        )
        # The model divides the projection by sqrt(hidden_size). Before a norm, that only changes epsilon.
        eps = spec.norm_eps * spec.hidden_size
        self.norm = RMSNorm("model.per_layer_projection_norm", self.size, eps, runtime)
        self.scale = torch.full((1,), 0.5**0.5, dtype=torch.float32, device=runtime.device)
        copies = 2 + (runtime.group.size if runtime.group.sums_in_order else 0)
        self.activation_bytes = copies * width * runtime.dtype.itemsize

    def forward(self, token_ids: Tensor, embeddings: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's input, [tokens, size]."""
        rows, projected = self.table.embed(token_ids), self.projection(embeddings)
        norm = Norm(self.norm.weight, self.norm.eps)
        self.kernels.add_normed(rows.view(-1, self.size), projected.view(-1, self.size), norm, self.scale)
        return rows.split(self.size, dim=1)


class PerLayerGate(nn.Module):
    """Gates a layer's input by the hidden states, and projects it to their width. Every rank does it all."""

    def __init__(self, name: str, hidden_size: int, size: int, runtime: Runtime) -> None:
        super().__init__()
        self.gate = ReplicatedLinear(f"{name}.per_layer_input_gate", hidden_size, size, runtime)
        self.projection = ReplicatedLinear(f"{name}.per_layer_projection", size, hidden_size, runtime)
        self.kernels = runtime.kernels

    def forward(self, hidden: Tensor, layer_input: Tensor) -> Tensor:
        return self.projection(self.kernels.gelu_gate(self.gate(hidden), layer_input))
