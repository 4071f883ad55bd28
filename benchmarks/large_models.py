"""Write a folder with a large model's config and no weights, for --dry-run or --dummy-weight."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from benchmarks import shapes


def _minimax_m2(layers: int | None) -> dict[str, Any]:
    return {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "vocab_size": 200_064,
        "num_hidden_layers": layers or 62,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rotary_dim": 64,
        "max_position_embeddings": 196_608,
        "rope_theta": 5_000_000,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }


def _magistral_small(layers: int | None) -> dict[str, Any]:
    return {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "vocab_size": 131_072,
        "num_hidden_layers": layers or 40,
        "hidden_size": 5120,
        "intermediate_size": 32_768,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window": None,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000_000,
    }


def _glm(layers: int | None) -> dict[str, Any]:
    layers = layers or 78
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154_880,
        "num_hidden_layers": layers,
        "hidden_size": 6144,
        "intermediate_size": 12_288,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "indexer_types": ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(layers)],
        "max_position_embeddings": 1_048_576,
        "rope_theta": 8_000_000,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "quantization_config": {"quant_method": "w4afp8"},
    }


def _deepseek(layers: int | None) -> dict[str, Any]:
    glm = {key: value for key, value in _glm(layers).items() if key != "indexer_types"}
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    return glm | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "vocab_size": 129_280,
        "num_hidden_layers": layers or 61,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "max_position_embeddings": 163_840,
        "rope_theta": 10_000,
        "rope_scaling": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "n_group": 8,
        "topk_group": 4,
        "quantization_config": dict(shapes.FP8.config),
    }


MODELS: Mapping[str, Callable[[int | None], dict[str, Any]]] = MappingProxyType(
    {
        "minimax-m2": _minimax_m2,
        "magistral-small": _magistral_small,
        "glm-5.2": _glm,
        "deepseek-v3.2": _deepseek,
    }
)


def config_of(name: str, layers: int | None = None) -> dict[str, Any]:
    """With `layers`, only the first so many. GLM's and DeepSeek's first three have no experts."""
    common = {"torch_dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    return MODELS[name](layers) | common


def write_model(name: str, folder: Path, layers: int | None = None) -> None:
    config = config_of(name, layers)
    # For its tokenizer, which depends on no size but the vocabulary's.
    stand_in = shapes.Shape(hidden_size=1, layers=1, heads=1, mlp_size=1, vocab_size=config["vocab_size"])
    shapes.write_model(stand_in, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_models", description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    arguments = parser.parse_args()
    write_model(arguments.name, arguments.folder, arguments.layers)


if __name__ == "__main__":
    main()
