"""Gemma's decoder block, in which attention and the MLP each have a norm before them and another after."""

from typing import Any

from torch import Tensor, nn

from minisgl.core.model_spec import AttentionSpec, Experts, LayerSpec, ModelSpec
from minisgl.layers.dense_and_experts import DenseAndExperts
from minisgl.layers.mixers.attention import Attention
from minisgl.layers.mixers.mixer import CacheView
from minisgl.layers.mlp import GatedMLP
from minisgl.layers.norm import RMSNorm
from minisgl.layers.per_layer_inputs import PerLayerGate
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime, residual_bytes


class SandwichBlock(nn.Module):
    def __init__(self, name: str, spec: LayerSpec, model: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        assert isinstance(spec.mixer, AttentionSpec)
        size, eps, self.kernels = model.hidden_size, spec.norm_eps, runtime.kernels

        def norm(place: str) -> RMSNorm:
            return RMSNorm(f"{name}.{place}", size, eps, runtime, spec.norm_offset)

        self.mixer_norm, self.mixer_output_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self.mixer = Attention(f"{name}.self_attn", spec.mixer, size, eps, runtime, spec.norm_offset)
        self.mlp_norm = norm("pre_feedforward_layernorm")
        self.mlp_output_norm = norm("post_feedforward_layernorm")
        self.mlp = (
            DenseAndExperts(name, size, spec.mlp, eps, runtime)
            if isinstance(spec.mlp, Experts)
            else GatedMLP(f"{name}.mlp", size, spec.mlp, runtime)
        )
        if model.per_layer_input_size:
            self.gate = PerLayerGate(name, size, model.per_layer_input_size, runtime)
            self.gate_output_norm = norm("post_per_layer_input_norm")
        self.scalar = runtime.weight(Piece(f"{name}.layer_scalar", (1,))) if model.layer_scalars else None
        self.activation_bytes = residual_bytes(self, 6, size, runtime)  # one more output awaits its norm

    def forward(
        self,
        x: Tensor,
        cos_sin: Tensor,
        view: CacheView[Any],
        kept: Tensor | None,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        """h = x + norm(attention(norm(x))), then (h + norm(mlp(norm(h)))) x scalar, in place.

        GEMMs fuse the inner norms. An outer one needs the ranks' whole sum, so it follows the all-reduce,
        in one kernel with the residual. A `layer_input` is a third such term, before the scalar.
        """
        add_normed = self.kernels.add_normed
        attended = self.mixer(self.mixer_norm(x), cos_sin, view, kept, None)
        h = add_normed(x if kept is None else x.index_select(0, kept), *self.mixer_output_norm(attended))
        update = self.mlp_output_norm(self.mlp(self.mlp_norm(h)))
        branch_norms = self.mlp.output_norms if isinstance(self.mlp, DenseAndExperts) else None
        if layer_input is None:
            return add_normed(h, *update, self.scalar, branch_norms)
        h = add_normed(h, *update, None, branch_norms)
        gated = self.gate(h, layer_input if kept is None else layer_input.index_select(0, kept))
        return add_normed(h, *self.gate_output_norm(gated), self.scalar)
