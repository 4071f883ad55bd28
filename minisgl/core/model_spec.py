"""A model's network and its files, in terms that no longer name its family."""

from typing import Any

from msgspec import Struct


class LinearScaling(Struct, frozen=True, tag="linear", tag_field="rope_type"):
    factor: float


class Llama3Scaling(Struct, frozen=True, tag="llama3", tag_field="rope_type"):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class YarnScaling(Struct, frozen=True, tag="yarn", tag_field="rope_type"):
    factor: float
    original_max_position_embeddings: int
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    tied_embeddings: bool
    stored_dtype: str | None
    windows: tuple[int | None, ...]  # for each layer, how many tokens back it sees, or None for all
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


class Checkpoint(Struct, frozen=True):
    folder: str
    spec: ModelSpec
    weight_files: tuple[str, ...]  # empty with dummy weights
    eos_ids: frozenset[int]  # the tokenizer may add one more
    sampling_defaults: dict[str, Any]
