"""Write a folder with a published model's dimensions and no weights, to serve with --dummy-weight."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

EOS = "<eos>"


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    mlp_size: int
    shared_mlp_size: int = 0  # of the expert that every token uses


@dataclass(frozen=True)
class GatedDelta:
    """The layers of a hybrid that keep a recurrent state in place of KV: all but every `period`-th."""

    value_heads: int
    key_heads: int = 16
    head_dim: int = 128
    period: int = 4


@dataclass(frozen=True)
class Sliding:
    """The layers that attend within a window: all but every `period`-th."""

    window: int
    period: int


@dataclass(frozen=True)
class FullHeads:
    """Gemma 4's full layers have heads of their own size, and one projection for both keys and values."""

    kv_heads: int
    head_dim: int = 512


@dataclass(frozen=True)
class Format:
    """How the linear layers are quantised. The embedding and the head stay in bfloat16."""

    config: Mapping[str, Any]  # the checkpoint's `quantization_config`
    bits: float  # for each weight, with its share of the scales and zeros
    rate: float = 1  # of its products, beside bfloat16's, by the data sheet
    experts_only: bool = False


FP8 = Format(
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, bits=8, rate=2
)
AWQ = Format(
    {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True},
    bits=4 + (16 + 4) / 128,
)
NVFP4 = Format(
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    bits=4 + 8 / 16,
)
MXFP4 = Format({"quant_method": "mxfp4"}, bits=4 + 8 / 32, experts_only=True)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The defaults are what the Qwen3 models have in common."""

    hidden_size: int
    layers: int
    heads: int
    mlp_size: int
    kv_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936
    tied: bool = False
    experts: Experts | None = None
    gated_delta: GatedDelta | None = None  # makes it a Qwen3.5
    sliding: Sliding | None = None
    full_heads: FullHeads | None = None  # makes it a Gemma 4
    sinks: bool = False  # makes it a gpt-oss
    format: Format | None = None


_QWEN3_8B = Shape(hidden_size=4096, layers=36, heads=32, mlp_size=12288)
_QWEN3_MOE = Shape(
    hidden_size=2048, layers=48, heads=32, kv_heads=4, mlp_size=6144, experts=Experts(128, 8, 768)
)
_QWEN3_5_MOE = Shape(
    hidden_size=2048,
    layers=40,
    heads=16,
    kv_heads=2,
    head_dim=256,
    mlp_size=512,
    vocab_size=248_320,
    experts=Experts(256, 8, 512, shared_mlp_size=512),
    gated_delta=GatedDelta(value_heads=32),
)
_GEMMA4 = Shape(
    hidden_size=5376,
    layers=60,
    heads=32,
    kv_heads=16,
    head_dim=256,
    mlp_size=21504,
    vocab_size=262_144,
    tied=True,
    sliding=Sliding(window=1024, period=6),
    full_heads=FullHeads(kv_heads=4),
)
_GPT_OSS = Shape(
    hidden_size=2880,
    layers=24,
    heads=64,
    head_dim=64,
    mlp_size=2880,
    vocab_size=201_088,
    experts=Experts(32, 4, 2880),
    sliding=Sliding(window=128, period=2),
    sinks=True,
    format=MXFP4,
)

SHAPES: Mapping[str, Shape] = MappingProxyType(
    {
        "qwen3-0.6b": Shape(hidden_size=1024, layers=28, heads=16, mlp_size=3072, tied=True),
        "qwen3-8b": _QWEN3_8B,
        "qwen3-8b-awq": replace(_QWEN3_8B, format=AWQ),
        "qwen3-8b-nvfp4": replace(_QWEN3_8B, format=NVFP4),
        "qwen3-14b": Shape(hidden_size=5120, layers=40, heads=40, mlp_size=17408),
        # Other head sizes, group sizes and vocabularies, in Qwen3's architecture.
        "llama3.2-1b": Shape(
            hidden_size=2048, layers=16, heads=32, head_dim=64, mlp_size=8192, vocab_size=128_256, tied=True
        ),
        "qwen2.5-7b": Shape(
            hidden_size=3584, layers=28, heads=28, kv_heads=4, mlp_size=18944, vocab_size=152_064
        ),
        "qwen3-30b-a3b": _QWEN3_MOE,
        "qwen3-30b-a3b-awq": replace(_QWEN3_MOE, format=AWQ),
        "qwen3.5-27b": Shape(
            hidden_size=5120,
            layers=64,
            heads=24,
            kv_heads=4,
            head_dim=256,
            mlp_size=17408,
            vocab_size=248_320,
            gated_delta=GatedDelta(value_heads=48),
        ),
        "qwen3.5-35b-a3b": _QWEN3_5_MOE,
        "qwen3.5-35b-a3b-fp8": replace(_QWEN3_5_MOE, format=FP8),
        "gpt-oss-20b": _GPT_OSS,
        "gpt-oss-120b": replace(_GPT_OSS, layers=36, experts=Experts(128, 4, 2880)),
        "gemma-4-31b": _GEMMA4,
        "gemma-4-26b-a4b": replace(
            _GEMMA4,
            hidden_size=2816,
            layers=30,
            heads=16,
            kv_heads=8,
            mlp_size=2112,
            experts=Experts(128, 8, 704, shared_mlp_size=2112),
            full_heads=FullHeads(kv_heads=2),
        ),
    }
)


def word(token_id: int) -> str:
    """Every word is one token, so a client knows a prompt's length without a tokenizer."""
    return f"t{token_id}" if token_id else EOS


def write_model(shape: Shape, folder: Path, tokenizer_source: str | None = None) -> None:
    if any(folder.glob("*.safetensors")):
        raise SystemExit(f"error: {folder} holds a real model, whose config and tokenizer would be lost")
    folder.mkdir(parents=True, exist_ok=True)
    config = hf_config(shape)
    if tokenizer_source:
        from transformers import AutoTokenizer  # takes seconds

        tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
        tokenizer.save_pretrained(folder)
        config |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    else:
        _write_word_tokenizer(shape.vocab_size, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _write_word_tokenizer(vocab_size: int, folder: Path) -> None:
    words = WordLevel({word(token_id): token_id for token_id in range(vocab_size)}, unk_token=word(1))
    tokenizer = Tokenizer(words)
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": EOS,
        "chat_template": "{% for message in messages %}{{ message['content'] }} {% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))


def hf_config(shape: Shape) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["Qwen3MoeForCausalLM" if shape.experts else "Qwen3ForCausalLM"],
        "model_type": "qwen3_moe" if shape.experts else "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": shape.vocab_size,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "tie_word_embeddings": shape.tied,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000,
    }
    if shape.experts and shape.sinks:
        config |= _gpt_oss_config(shape.experts)
    elif shape.experts:
        config["num_experts"] = shape.experts.count
        config["num_experts_per_tok"] = shape.experts.per_token
        config["moe_intermediate_size"] = shape.experts.mlp_size
        config["norm_topk_prob"] = True
    if shape.gated_delta:
        del config["rope_theta"]
        config |= _qwen3_5_config(shape, shape.gated_delta)
    if shape.sliding:
        kinds = ["sliding_attention"] * (shape.sliding.period - 1) + ["full_attention"]
        config["layer_types"] = [kinds[layer % len(kinds)] for layer in range(shape.layers)]
        config["sliding_window"] = shape.sliding.window
    if shape.full_heads:
        config = _as_gemma4(config, shape.full_heads)
    if shape.format:
        config["quantization_config"] = dict(shape.format.config)
    return config


def _gpt_oss_config(experts: Experts) -> dict[str, Any]:
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.per_token,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rope_scaling": yarn | {"beta_fast": 32.0, "beta_slow": 1.0},
    }


def _qwen3_5_config(shape: Shape, delta: GatedDelta) -> dict[str, Any]:
    kinds = ["linear_attention"] * (delta.period - 1) + ["full_attention"]
    config: dict[str, Any] = {
        "architectures": ["Qwen3_5MoeForCausalLM" if shape.experts else "Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_moe_text" if shape.experts else "qwen3_5_text",
        "layer_types": [kinds[layer % delta.period] for layer in range(shape.layers)],
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.head_dim,
        "linear_value_head_dim": delta.head_dim,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262_144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
    }
    if shape.experts:
        config["shared_expert_intermediate_size"] = shape.experts.shared_mlp_size
    return config


def _as_gemma4(config: dict[str, Any], full: FullHeads) -> dict[str, Any]:
    qwens = ("hidden_act", "rope_theta", "num_experts_per_tok", "norm_topk_prob")
    return {key: value for key, value in config.items() if key not in qwens} | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.kv_heads,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", help="a folder or hub id, whose tokenizer and vocabulary to take")
    arguments = parser.parse_args(argv)
    write_model(SHAPES[arguments.shape], arguments.folder, arguments.tokenizer)


if __name__ == "__main__":
    main()
