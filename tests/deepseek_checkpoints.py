"""Tiny checkpoints of DeepSeek's design, spelt as they are published."""

import json
import shutil

import safetensors.torch
import transformers

from tests.checkpoints import edit_json, edit_tensors, write_checkpoint

# At these sizes, a chunk of 38 tokens or more takes the expanded form.
SIZES = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
}
YARN = {
    "type": "yarn",
    "factor": 8,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_PARTICULARS = {
    "deepseek_v3": {},
    "deepseek_v32": {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 12},
    "glm4_moe_lite": {"n_group": 1, "topk_group": 1, "rope_scaling": None},
}
_NOT_PUBLISHED = (
    "rope_parameters",
    "head_dim",
    "qk_head_dim",
    "layer_types",
    "mlp_layer_types",
    "num_mtp_layers",
)


def write_published(folder, family, **changes):
    """It has one more layer, for multi-token prediction."""
    settings = {"rope_scaling": YARN, "rope_theta": 500} | SIZES | _PARTICULARS[family] | changes
    rope = {key: settings.pop(key) for key in ("rope_scaling", "rope_theta")}
    write_checkpoint(folder, family, **settings)
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    remove = (*_NOT_PUBLISHED, "rope_interleave") if "rope_interleave" not in changes else _NOT_PUBLISHED
    edit_json(folder / "config.json", remove=remove, num_nextn_predict_layers=1, **rope, **routing)
    extra = f"model.layers.{settings.get('num_hidden_layers', 2)}"

    def with_mtp(tensors):
        norms = {
            f"{extra}.{name}.weight": tensors["model.norm.weight"].clone() for name in ("enorm", "hnorm")
        }
        return tensors | norms | {f"{extra}.embed_tokens.weight": tensors["lm_head.weight"].clone()}

    edit_tensors(folder, with_mtp)
    return folder


def wrap_as_kimi(plain):
    """Returns a copy of a DeepSeek V3 checkpoint, inside Kimi K2.5's wrapper and beside a vision tower."""
    folder = shutil.copytree(plain, plain.with_name(f"{plain.name}-kimi"))
    text = json.loads((plain / "config.json").read_text()) | {"model_type": "kimi_k2"}
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    outer = {"vision_config": vision, "projection_hidden_size": 8, "tie_word_embeddings": False}
    unquantised = {key: value for key, value in text.items() if key != "quantization_config"}
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=unquantised, **outer)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    named = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    (folder / "config.json").write_text(json.dumps(outer | named | {"text_config": text}))
    language = safetensors.torch.load_file(plain / "model.safetensors")

    def wrapped(tensors):
        towers = {name: tensor for name, tensor in tensors.items() if "language_model" not in name}
        return towers | {f"language_model.{name}": tensor for name, tensor in language.items()}

    edit_tensors(folder, wrapped)
    return folder
