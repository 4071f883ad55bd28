"""Tiny SmolLM3, GLM-4.x and Mistral 3 checkpoints as published, each with a twin for transformers."""

import json
import shutil

import torch
import transformers

from tests.checkpoints import TINY, byte_tokenizer, edit_json, edit_tensors, write_checkpoint
from tests.float_packers import PROJECTIONS, pack
from tests.mistral_files import THETA

SMOLLM3 = {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "pad_token_id": None}
GLM4 = {
    "num_hidden_layers": 3,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
ORIGINAL_LENGTH = 16  # so short that queries are scaled in most prompts
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": THETA,
    "factor": 32.0,
    "original_max_position_embeddings": ORIGINAL_LENGTH,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_PIXTRAL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_STATIC_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}


def write_smollm3(root, **settings):
    twin = write_checkpoint(root / "twin", "smollm3", **SMOLLM3 | settings)
    return twin, _with_older_rope(twin, root / "published")


def write_glm4(root, **settings):
    """The layer after the last is for multi-token prediction."""
    twin = write_checkpoint(root / "twin", "glm4_moe", **GLM4 | settings)
    folder = _with_older_rope(twin, root / "published")
    edit_json(folder / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)
    modules = ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj")
    mtp = {f"model.layers.{GLM4['num_hidden_layers']}.{name}.weight": torch.ones(2, 2) for name in modules}
    edit_tensors(folder, lambda tensors: tensors | mtp)
    return twin, folder


def write_magistral(root):
    twin = write_checkpoint(root / "twin", "mistral", sliding_window=None)
    return twin, with_vision_tower(twin)


def write_ministral(root, rope=(), **settings):
    """A `Ministral3ForCausalLM`, which is its own twin."""
    rope = MINISTRAL_ROPE | dict(rope)
    twin = write_checkpoint(root / "twin", "ministral3", rope_parameters=rope, rms_norm_eps=1e-3, **settings)
    return twin, twin


def write_ministral_fp8(root):
    """As Ministral 3 3B Instruct: wrapped, tied, and in static FP8."""
    twin, _ = write_ministral(root, tie_word_embeddings=True)
    folder = in_static_fp8(with_vision_tower(twin), "language_model")
    in_static_fp8(twin)  # only for the rounding of its weights
    return twin, folder


def with_vision_tower(twin):
    """A `Mistral3ForConditionalGeneration` around the twin. Only `text_config` says if the head is tied."""
    text = transformers.AutoModelForCausalLM.from_pretrained(twin)
    tied = text.config.tie_word_embeddings
    config = transformers.Mistral3Config(
        text_config=text.config.to_dict() | {"architectures": None},
        vision_config=_PIXTRAL | {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 8},
        image_token_index=TINY["vocab_size"] - 1,
        tie_word_embeddings=tied,
    )
    model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder := twin.with_name("wrapped"))
    byte_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", remove=["tie_word_embeddings"])
    assert b'"language_model.model.norm.weight"' in (folder / "model.safetensors").read_bytes()
    return folder


def in_static_fp8(twin, prefix=""):
    """Returns a new folder, with one scale for each matrix and for its inputs. `twin` is rounded to match."""

    def packer(weight):
        scale = (weight.abs().max() / 448).bfloat16()
        values = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = {"weight": values, "weight_scale_inv": scale, "activation_scale": scale * 7}
        return stored, values.float() * scale

    folder = pack(twin, {prefix + PROJECTIONS: packer})
    edit_json(folder / "config.json", quantization_config=_STATIC_FP8)
    return folder


def _with_older_rope(twin, folder):
    config = shutil.copytree(twin, folder) / "config.json"
    rope = json.loads(config.read_text())["rope_parameters"]
    del rope["rope_type"]
    edit_json(config, remove=["rope_parameters"], rope_scaling=None, **rope)
    return folder
