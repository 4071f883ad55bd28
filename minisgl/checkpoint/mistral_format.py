"""Mistral's native format: reads params.json, and maps tensor names to those of consolidated.safetensors."""

from typing import Any

import msgspec
from msgspec.structs import replace

from minisgl.core import StartupError
from minisgl.core.model_spec import Count, ModelSpec
from minisgl.models.families import model_spec

# With any of these keys the tensors might load, but the model would compute something else.
_UNSUPPORTED = (
    "moe",
    "quantization",
    "quantization_config",
    "yarn",
    "llama_4_scaling",
    "use_scaled_rope",
    "ragged_attention",
    "kv_lora_rank",
)
_RENAMES = (
    ("model.embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("model.", ""),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    *((f"self_attn.{letter}_proj", f"attention.w{letter}") for letter in "qkvo"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.down_proj", "feed_forward.w2"),
    ("mlp.up_proj", "feed_forward.w3"),
)


class _Params(msgspec.Struct):
    """The fields of params.json, renamed to their config.json equivalents."""

    vocab_size: Count
    hidden_size: Count = msgspec.field(name="dim")
    intermediate_size: Count = msgspec.field(name="hidden_dim")
    num_hidden_layers: Count = msgspec.field(name="n_layers")
    num_attention_heads: Count = msgspec.field(name="n_heads")
    num_key_value_heads: Count = msgspec.field(name="n_kv_heads")
    rms_norm_eps: float = msgspec.field(name="norm_eps")
    tie_word_embeddings: bool = msgspec.field(name="tied_embeddings", default=False)
    hidden_act: str = msgspec.field(name="activation", default="silu")
    head_dim: Count | None = None
    rope_theta: float = 1e6
    sliding_window: Count | None = None
    max_position_embeddings: Count = 32768  # many files don't say, and all the models reach this


def spec_of_params(params: dict[str, Any]) -> ModelSpec:
    if found := [key for key in _UNSUPPORTED if params.get(key)]:
        raise StartupError(f"params.json: {found[0]} is not supported; only plain, dense models load from it")
    given = {key: value for key, value in params.items() if value is not None}
    if "max_seq_len" in given:
        given.setdefault("max_position_embeddings", given["max_seq_len"])
    try:
        config = msgspec.structs.asdict(msgspec.convert(given, _Params, strict=False))
        return model_spec(config | {"architectures": ["MistralForCausalLM"], "dtype": "bfloat16"})
    except (msgspec.ValidationError, StartupError) as error:
        raise StartupError(f"params.json: {str(error).removeprefix('config.json: ')}") from None


def for_consolidated_weights(spec: ModelSpec) -> ModelSpec:
    """Adapt a spec to consolidated.safetensors: Mistral's tensor names, and interleaved RoPE.

    The Hugging Face copy of the same model has Q and K permuted, so the RoPE style depends on which weights
    are loaded, not on which config is read.
    """
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, rope=replace(layer.mixer.rope, adjacent=True)))
        if layer.mixer.rope
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=layers, renames=_RENAMES)
