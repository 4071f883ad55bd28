"""From a Hugging Face config.json to a `ModelSpec`, with a file for each family of models."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import msgspec

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    kimi_k25,
    llama,
    minimax_m2,
    mistral,
    mistral3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
    smollm3,
    smolvlm,
)
from minisgl.models.hf_config import HFConfig
from minisgl.models.quantisation_configs import quantisation_of
from minisgl.models.wrapped_config import unwrapped

FAMILIES: Mapping[str, Callable[[HFConfig], ModelSpec]] = MappingProxyType(
    {
        "LlamaForCausalLM": llama.llama,
        "SmolLM3ForCausalLM": smollm3.smollm3,
        "Idefics3ForConditionalGeneration": smolvlm.smolvlm,
        "SmolVLMForConditionalGeneration": smolvlm.smolvlm,
        "MistralForCausalLM": mistral.mistral,
        "Mistral3ForConditionalGeneration": mistral3.mistral3,
        "Ministral3ForCausalLM": mistral3.ministral3,
        "Qwen2ForCausalLM": qwen2.qwen2,
        "Qwen3ForCausalLM": qwen3.qwen3,
        "Qwen3MoeForCausalLM": qwen3_moe.qwen3_moe,
        "Qwen2_5_VLForConditionalGeneration": qwen_vl.qwen2_5_vl,
        "Qwen3VLForConditionalGeneration": qwen_vl.qwen3_vl,
        "Qwen3VLMoeForConditionalGeneration": qwen_vl.qwen3_vl_moe,
        "Qwen3NextForCausalLM": qwen3_5.qwen3_next,
        "Qwen3_5ForCausalLM": qwen3_5.qwen3_5,
        "Qwen3_5ForConditionalGeneration": qwen3_5.qwen3_5,
        "Qwen3_5MoeForCausalLM": qwen3_5.qwen3_5_moe,
        "Qwen3_5MoeForConditionalGeneration": qwen3_5.qwen3_5_moe,
        "Gemma3ForCausalLM": gemma3.gemma3,
        "Gemma3ForConditionalGeneration": gemma3.gemma3,
        "Gemma4ForCausalLM": gemma4.gemma4,
        "Gemma4ForConditionalGeneration": gemma4.gemma4,
        "GptOssForCausalLM": gpt_oss.gpt_oss,
        "MiniMaxM2ForCausalLM": minimax_m2.minimax_m2,
        "Glm4MoeForCausalLM": glm4_moe.glm4_moe,
        "GlmMoeDsaForCausalLM": glm_moe_dsa.glm_moe_dsa,
        "Glm4MoeLiteForCausalLM": glm4_moe_lite.glm4_moe_lite,
        "DeepseekV3ForCausalLM": deepseek_v3.deepseek_v3,
        "DeepseekV32ForCausalLM": deepseek_v3.deepseek_v32,
        "KimiK25ForConditionalGeneration": kimi_k25.kimi_k25,
        "Kimi_K25ForConditionalGeneration": kimi_k25.kimi_k25,  # as transformers saves it
    }
)


def model_spec(config: HFConfig) -> ModelSpec:
    config = unwrapped(config)
    named = config.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    family = next((family for name, family in FAMILIES.items() if name in named), None)
    if family is None:
        raise StartupError(f"config.json: unknown architecture {named}; minisgl runs {', '.join(FAMILIES)}")
    try:
        return msgspec.structs.replace(family(config), quantisation=quantisation_of(config))
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError) as error:
        raise StartupError(f"config.json has a bad value: {error}") from None
