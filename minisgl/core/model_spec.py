"""A model's architecture, layer by layer, and its files. Nothing here names a family.

Specs are sent to each child process, so those that repeat for every layer are encoded as arrays.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from minisgl.core.pooling import PoolingSpec
from minisgl.core.quantisation import Quantisation

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0, lt=1e38)]  # and finite in float32


class LinearScaling(Struct, frozen=True, tag="linear", tag_field="rope_type"):
    factor: Positive


class Llama3Scaling(Struct, frozen=True, tag="llama3", tag_field="rope_type"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class YarnScaling(Struct, frozen=True, tag="yarn", tag_field="rope_type"):
    factor: Positive
    original_max_position_embeddings: Count
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True


class ProportionalScaling(Struct, frozen=True, tag="proportional", tag_field="rope_type"):
    """Only the fastest pairs rotate. Unlike partial rope, pairs and frequencies span all `RopeSpec.size`."""

    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | ProportionalScaling


class RopeSpec(Struct, frozen=True, array_like=True):
    size: int  # how many of a head's dimensions rotate
    theta: float
    scaling: RopeScaling | None = None
    adjacent: bool = False  # neighbouring dimensions rotate together, rather than the two halves


class QueryScaling(Struct, frozen=True, array_like=True):
    """Multiplies a query by 1 + beta x ln(1 + position // original_length)."""

    beta: float
    original_length: int


class AttentionSpec(Struct, frozen=True, kw_only=True, array_like=True, tag="attention"):
    """Grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    rope: RopeSpec | None
    window: int | None = None  # how many tokens a token sees, itself included, or None for all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what each RMS norm of queries and keys spans
    gated: bool = False  # each head's query is followed by a gate, whose sigmoid multiplies the head's output
    sinks: bool = False  # each head has a learned score, which joins the softmax and has no value
    value_norm: bool = False  # each head's values get an RMS norm without weights
    values_from_keys: bool = False  # there is no V projection: values are the keys before their norm and rope
    kv_from: int | None = None  # the earlier layer whose cache this one reads, having no K or V of its own
    query_scaling: QueryScaling | None = None
    bidirectional_images: bool = False  # an image's tokens also see the later tokens of that image

    @property
    def kv_projections(self) -> int:
        """How many of the K and V projections the layer has."""
        return 0 if self.kv_from is not None else 1 if self.values_from_keys else 2


class IndexerSpec(Struct, frozen=True, array_like=True):
    """The small attention that chooses each token's keys in DeepSeek sparse attention."""

    num_heads: int
    head_dim: int
    adjacent: bool = True  # as in `RopeSpec`; it need not agree with the attention's


class LatentSpec(Struct, frozen=True, kw_only=True, array_like=True, tag="latent"):
    """Multi-head latent attention (MLA), to all earlier tokens or to those that an indexer chooses."""

    num_heads: int
    head_dim: int  # of queries and keys, with the part that rotates
    value_dim: int
    kv_rank: int
    query_rank: int | None  # without one, a single projection makes the queries
    scale: float  # multiplies the scores before the softmax
    rope: RopeSpec
    top_k: int | None = None  # how many keys a token attends to, or None for all
    indexer: IndexerSpec | None = None  # without one, a layer with `top_k` reuses the last indexer's choice

    @property
    def num_kv_heads(self) -> int:
        """All heads share the latent, so every rank caches a copy."""
        return 1


class GatedDeltaSpec(Struct, frozen=True, kw_only=True, array_like=True, tag="gated_delta"):
    """Linear attention by the gated delta rule, which keeps a recurrent state in place of a KV cache."""

    num_heads: int  # of values, each with a state
    num_key_heads: int  # of queries and keys; consecutive value heads share one
    key_dim: int
    value_dim: int
    conv_width: int  # how many tokens the causal convolution spans
    grouped: bool = False  # the checkpoint fuses the input projections, and orders their rows by key head

    @property
    def num_kv_heads(self) -> int:
        """Key heads shard as attention's KV heads do."""
        return self.num_key_heads

    @property
    def rope(self) -> None:
        """The recurrence itself orders the tokens."""


class DenseMLP(Struct, frozen=True, array_like=True, tag="dense"):
    size: int
    bias: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"


class Experts(Struct, frozen=True, array_like=True, tag="experts"):
    count: int
    per_token: int
    mlp_size: int
    renormalise: bool  # whether a token's weights are scaled to add up to 1
    sigmoid: bool = False  # the scores are sigmoids, and a bias helps to choose; else they are a softmax
    scale: float = 1.0  # of the weights
    shared_size: int = 0  # of an MLP that every token passes through as well
    shared_gate: bool = False  # that MLP is weighted by the sigmoid of a score of its own
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
    activation_limit: float | None = None  # where `clamped_swiglu` clamps
    bias: bool = False  # of the router's logits and of each expert's projections
    groups: int = 1  # equal ranges of experts, for grouped routing
    kept_groups: int = 1  # how many of them a token may choose from


MixerSpec = AttentionSpec | LatentSpec | GatedDeltaSpec


class LayerSpec(Struct, frozen=True, array_like=True):
    """One decoder block: a token mixer and an MLP, each behind an RMS norm."""

    mixer: MixerSpec
    mlp: DenseMLP | Experts
    norm_eps: float
    norm_offset: float = 0.0  # added to the stored weights of its norms, those of queries and keys too


class VisionSpec(Struct, frozen=True, kw_only=True):
    """A vision tower, whose rows replace the embeddings of an image's placeholder tokens."""

    model_type: str  # transformers' name, which chooses the tower and the image processor
    config: dict[str, Any]  # config.json, for transformers to build the tower from
    processor: dict[str, Any]  # the image processor's settings
    token_id: int  # the placeholder
    max_tokens: int  # of one `PromptImage`
    patches_per_token: int  # how many of the tower's own tokens merge into one of the decoder's
    rope_axes: tuple[int, ...] = ()  # M-RoPE: whether each frequency follows time (0), row (1) or column (2)
    deepstack_layers: int = 0  # a further part of the tower's rows is added after each of so many layers
    pad_id: int | None = None  # looked up in place of the placeholder, for per-layer inputs


class DrafterSpec(Struct, frozen=True, kw_only=True):
    """A drafter that pairs the model's hidden states at a position with the next token's embedding."""

    kind: Literal["eagle3", "mtp", "qwen_mtp"]
    # The model's layers whose inputs it reads. The number of layers stands for the last one's output.
    taps: tuple[int, ...] = ()
    target_size: int = 0  # the width of each of those
    # The rest is EAGLE-3's.
    head_size: int = 0  # its head scores only so many tokens
    own_embedding: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the states that it reads
    fc_norm: bool = False  # one for each
    norm_output: bool = False  # its next step reads its state after the final norm, as MTP's does


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float  # of the final norm
    norm_offset: float = 0.0
    max_positions: int
    tied_embeddings: bool
    stored_dtype: str | None
    overflows_float16: bool = False
    needs_bos: bool = False  # plain text must start with BOS, even if the tokenizer's files add none
    embedding_factor: float = 1.0
    logit_cap: float | None = None  # logits become cap x tanh(logits / cap)
    sandwich_norms: bool = False  # each mixer and MLP is also followed by a norm, before the residual sum
    layer_scalars: bool = False  # with those, a stored number multiplies each layer's whole output
    per_layer_input_size: int = 0  # with those, the width of a second embedding that each layer gates in
    quantisation: Quantisation | None = None
    renames: tuple[tuple[str, str], ...] = ()  # replacements, in turn, from our tensor names to the files'
    skipped_modules: tuple[str, ...] = ()  # that the files may hold and we don't run, such as a vision tower
    interleaved_experts: bool = False  # the files stack experts as gpt-oss's do, where gate and up alternate
    pooling: PoolingSpec | None = None  # it is served for vectors or scores
    encoder: dict[str, Any] | None = None  # the config.json of a BERT, which has no `layers` of ours
    vision: VisionSpec | None = None
    drafter: DrafterSpec | None = None  # it is no model of its own

    def stored_name(self, name: str) -> str:
        """Translate one of our tensor names into the checkpoint's, but for a wrapper's prefix."""
        for ours, theirs in self.renames:
            name = name.replace(ours, theirs)
        return name

    @property
    def returns_states(self) -> bool:
        """Whether the decoder ends in its final hidden states, and has no head that makes logits."""
        return bool(self.pooling and self.pooling.task == "embed")

    @property
    def output_size(self) -> int:
        return self.hidden_size if self.returns_states else self.vocab_size

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, Experts) for layer in self.layers)

    def sees_ahead(self, layer: int) -> bool:
        """Whether an image's tokens attend to the later ones of that image, in this layer."""
        return isinstance(mixer := self.layers[layer].mixer, AttentionSpec) and mixer.bidirectional_images

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        """The numbers of heads and of KV heads, for each kind of layer."""
        return sorted({(layer.mixer.num_heads, layer.mixer.num_kv_heads) for layer in self.layers})

    @property
    def rank_counts(self) -> list[int]:
        """The numbers of ranks that give each whole query heads, and whole KV heads or a copy of one."""
        heads = self.head_counts
        return [
            ranks
            for ranks in range(1, min(heads)[0] + 1)
            if all(q % ranks == 0 and 0 in (kv % ranks, ranks % kv) for q, kv in heads)
        ]


class FileIdentity(Struct, frozen=True):
    real_path: str  # with symlinks followed
    size: int
    modified_ns: int
    digest: str  # of its header and a sample of each tensor


class Checkpoint(Struct, frozen=True):
    folder: str
    spec: ModelSpec
    weight_files: tuple[str, ...]  # empty with dummy weights
    eos_ids: frozenset[int]  # the tokenizer may add one more
    sampling_defaults: dict[str, Any]
    tokenizer_folder: str | None = None  # where it is not `folder`
    hf_overrides: dict[str, Any] = {}  # `spec` has them already
    tekken: bool = False  # the tokenizer is Mistral's tekken.json
    trust_tokenizer_code: bool = False
    draft: "Checkpoint | None" = None
    weight_index: str | None = None  # the file that assigns each tensor to a shard
    identities: dict[str, FileIdentity] = {}  # of the weight files and their index, at the start
