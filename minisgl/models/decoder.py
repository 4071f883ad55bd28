"""The decoder that every family runs on: a pre-norm transformer, built from a `ModelSpec`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from minisgl.core.model_spec import AttentionSpec, Experts, GatedDeltaSpec, LatentSpec, LayerSpec, ModelSpec
from minisgl.layers.mixers.attention import Attention
from minisgl.layers.mixers.gated_delta import GatedDelta
from minisgl.layers.mixers.latent_attention import LatentAttention
from minisgl.layers.mixers.mixer import CacheView, Mixer
from minisgl.layers.mlp import GatedMLP
from minisgl.layers.moe import MixtureOfExperts
from minisgl.layers.norm import Normed, RMSNorm
from minisgl.layers.per_layer_inputs import PerLayerInputs
from minisgl.layers.rope import Rope
from minisgl.layers.vocabulary import Embedding, LMHead, StateHead
from minisgl.layers.weights import Runtime, residual_bytes
from minisgl.models.sandwich_block import SandwichBlock
from minisgl.models.vision.inputs import ImageInputs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Block(nn.Module):
    def __init__(self, name: str, spec: LayerSpec, model: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        hidden_size = model.hidden_size
        norm = hidden_size, spec.norm_eps, runtime, spec.norm_offset
        self.mixer_norm = RMSNorm(f"{name}.input_layernorm", *norm)
        self.mixer = _build_mixer(name, spec, hidden_size, runtime)
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", *norm)
        self.mlp = (
            MixtureOfExperts(f"{name}.mlp", hidden_size, spec.mlp, runtime)
            if isinstance(spec.mlp, Experts)
            else GatedMLP(f"{name}.mlp", hidden_size, spec.mlp, runtime)
        )
        self.activation_bytes = residual_bytes(self, 5, hidden_size, runtime)

    def forward(self, x: Tensor, cos_sin: Tensor, view: CacheView[Any], kept: Tensor | None) -> Tensor:
        """h = x + attention(norm(x)), then h + mlp(norm(h)), in place. GEMMs fuse the norms and sums."""
        residual = x if kept is None else x.index_select(0, kept)
        h = self.mixer(self.mixer_norm(x), cos_sin, view, kept, residual)
        return self.mlp(self.mlp_norm(h), residual=h) if len(h) else h


def _build_mixer(name: str, spec: LayerSpec, hidden_size: int, runtime: Runtime) -> Mixer[Any]:
    match spec.mixer:
        case AttentionSpec():
            return Attention(
                f"{name}.self_attn", spec.mixer, hidden_size, spec.norm_eps, runtime, spec.norm_offset
            )
        case LatentSpec():
            return LatentAttention(f"{name}.self_attn", spec.mixer, hidden_size, runtime)
        case GatedDeltaSpec():
            return GatedDelta(f"{name}.linear_attn", spec.mixer, hidden_size, spec.norm_eps, runtime)


class Model(nn.Module):
    """What a worker runs: a `Decoder`, or a drafter. Each has blocks between an embedding and a head."""

    embedding: Embedding
    head: Any  # has `logits`, as `LMHead` does

    def __init__(self, spec: ModelSpec, runtime: Runtime, blocks: Sequence[Block | SandwichBlock]) -> None:
        super().__init__()
        self.spec, self.kernels = spec, runtime.kernels
        self.blocks, self.mixers = nn.ModuleList(blocks), [block.mixer for block in blocks]
        # Layers with the same rope share its cosines and sines. One without a rope ignores the first.
        ropes = list(dict.fromkeys(layer.mixer.rope for layer in spec.layers if layer.mixer.rope))
        self.ropes = [Rope(rope, runtime, spec.vision.rope_axes if spec.vision else ()) for rope in ropes]
        self.rope_of_layer = [ropes.index(layer.mixer.rope or ropes[0]) for layer in spec.layers]
        # Bytes a token. The allocator reuses a freed tensor only for its own size, so module types add up.
        largest: dict[type, int] = {}
        for part in (part for block in blocks for part in (block, block.mixer, block.mlp)):
            largest[type(part)] = max(largest.get(type(part), 0), part.activation_bytes)
        self.activation_bytes = sum(largest.values()) + sum(4 * rope.size for rope in ropes)


class Decoder(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        kind: type[Block | SandwichBlock] = SandwichBlock if spec.sandwich_norms else Block
        blocks = [kind(f"model.layers.{n}", layer, spec, runtime) for n, layer in enumerate(spec.layers)]
        super().__init__(spec, runtime, blocks)
        self.embedding = Embedding(EMBEDDING, spec, runtime)
        self.per_layer_inputs = PerLayerInputs(spec, runtime) if spec.per_layer_input_size else None
        self.norm = RMSNorm("model.norm", spec.hidden_size, spec.norm_eps, runtime, spec.norm_offset)
        self.head = StateHead(runtime) if spec.returns_states else LMHead(HEAD, spec, runtime, self.embedding)
        self.activation_bytes += self.per_layer_inputs.activation_bytes if self.per_layer_inputs else 0
        self.taps: dict[int, Tensor] = {}  # where a drafter wants copies of states; see `DrafterSpec.taps`
        self.runs_all_tokens = False  # through the last layer too, whichever are kept

    def forward(
        self,
        token_ids: Tensor,
        embeddings: Tensor,
        rope_positions: Tensor,
        views: Mapping[int, CacheView[Any]],
        kept: Tensor | None,
        images: ImageInputs,
    ) -> Normed:
        """Runs a step's tokens through all layers, and returns the states that `head` turns into logits.

        `embeddings` is [tokens, hidden_size], and is overwritten. `views` has each layer's cache. If `kept`
        is given, only the tokens at those indices get a state, which saves most of the last layer's work.
        """
        cos_sins = [rope(rope_positions, images.rope_offsets) for rope in self.ropes]
        token_ids = images.splice(token_ids, embeddings)
        x, final_tap = embeddings, self.taps.get(len(self.blocks))
        # The last layer drops the tokens that need no logits, unless a drafter or LoRA needs them all.
        keeps_at = len(self.blocks) - (final_tap is None and not self.runs_all_tokens)
        inputs = self.per_layer_inputs(token_ids, embeddings) if self.per_layer_inputs else ()
        for layer, (block, rope) in enumerate(zip(self.blocks, self.rope_of_layer, strict=True)):
            if layer in self.taps:
                self.taps[layer][: len(x)] = x
            own = inputs[layer : layer + 1]  # empty in most models
            x = block(x, cos_sins[rope], views[layer], kept if layer == keeps_at else None, *own)
            images.add_deepstack(x, layer)
        if final_tap is not None:
            final_tap[: len(x)] = x
        if kept is not None and keeps_at == len(self.blocks):
            x = x.index_select(0, kept)
        return self.norm(x)
