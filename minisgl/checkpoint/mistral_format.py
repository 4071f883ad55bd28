"""Mistral's native format: reads params.json, and maps tensor names to those of consolidated.safetensors."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from minisgl.core import StartupError
from minisgl.core.model_spec import Count, ModelSpec, Positive
from minisgl.models.families import model_spec

# With any of these keys the tensors might load, but the model would compute something else.
_UNSUPPORTED = ("moe", "quantization_config", "use_scaled_rope", "ragged_attention", "kv_lora_rank")
_VISION_MODULES = ("vision_encoder", "vision_language_adapter", "patch_merger", "pre_mm_projector_norm")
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
    *(
        (f"self_attn.{kind}_scale", f"attention.{kind}_fake_quantizer.qscale_act")
        for kind in ("k", "v", "kv")
    ),
)
_FP8_SCALES = ("weight_scale_inv", "qscale_weight")


class _Yarn(msgspec.Struct, forbid_unknown_fields=True):
    factor: Positive
    original_max_position_embeddings: Count
    beta_fast: Positive = msgspec.field(name="beta", default=32)
    beta_slow: Positive = msgspec.field(name="alpha", default=1)
    apply_scale: bool = True  # whether cosines and sines grow with the factor


class _QueryScaling(msgspec.Struct, forbid_unknown_fields=True):
    original_max_position_embeddings: Count
    beta: float


class _Quantisation(msgspec.Struct):
    qformat_weight: Literal["fp8_e4m3"]
    qscheme_weight: Literal["TENSOR"] | None = None
    qscheme_act: Literal["TENSOR", "NO_SCALES"] | None = None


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
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryScaling | None = None
    quantization: _Quantisation | None = None


def spec_of_params(params: dict[str, Any]) -> ModelSpec:
    if found := [key for key in _UNSUPPORTED if params.get(key)]:
        raise StartupError(f"params.json: {found[0]} is not supported; only dense models load from it")
    given = {key: value for key, value in params.items() if value not in (None, {})}
    if "max_seq_len" in given:
        given.setdefault("max_position_embeddings", given["max_seq_len"])
    try:
        read = msgspec.convert(given, _Params, strict=False)
        config = msgspec.structs.asdict(read) | {
            "rope_parameters": _rope_parameters(read),
            "dtype": "bfloat16",
        }
        if read.quantization:
            config["quantization_config"] = {"quant_method": "fp8"}
        # Ministral 3's family takes all that a plain Mistral may have.
        name = "Mistral3ForConditionalGeneration" if "vision_encoder" in given else "Ministral3ForCausalLM"
        return model_spec(config | {"architectures": [name], "model_type": "ministral3"})
    except (msgspec.ValidationError, StartupError) as error:
        raise StartupError(f"params.json: {str(error).removeprefix('config.json: ')}") from None


def _rope_parameters(params: _Params) -> dict[str, Any]:
    """Spell YaRN and the queries' scaling as config.json does, which has one original length for both."""
    rope: dict[str, Any] = {"rope_type": "default"}
    if yarn := params.yarn:
        rope = msgspec.structs.asdict(yarn) | {"rope_type": "yarn", "mscale": 1.0}
        rope["mscale_all_dim"] = 0.0 if rope.pop("apply_scale") else 1.0
    if scaling := params.llama_4_scaling:
        length, key = scaling.original_max_position_embeddings, "original_max_position_embeddings"
        if rope.setdefault(key, length) != length:
            raise StartupError(f"yarn and llama_4_scaling must have the same {key}")
        rope["llama_4_scaling_beta"] = scaling.beta
    return rope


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
    # Other tools' formats keep their own names for scales in these files.
    is_own_fp8 = spec.quantisation and spec.quantisation.method == "fp8" and not spec.quantisation.default
    renames = (*_RENAMES, _FP8_SCALES) if is_own_fp8 else _RENAMES
    return replace(spec, layers=layers, renames=renames, skipped_modules=_VISION_MODULES)
