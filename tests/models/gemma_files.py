"""Tiny Gemma checkpoints: as transformers saves a text model, and as Google publishes a wrapped one."""

import json
import shutil

import torch

from tests.checkpoints import TINY, VOCAB, edit_tensors, stacked_experts, write_checkpoint

S, F = "sliding_attention", "full_attention"
_COMMON = {"sliding_window": 9, "num_hidden_layers": 3}
_GEMMA4 = _COMMON | {
    "layer_types": [S, S, F],
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,  # low enough to bend most logits
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
# In the published spelling, which transformers reads and does not write.
SETTINGS = {
    "gemma3": _COMMON
    | {
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 21,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "dense": _GEMMA4,
    "moe": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 37},
    "e2b": _GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [S, F, S, S, F],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB,
        "attention_k_eq_v": False,
    },
}


def published_config(kind, **changes):
    version = 3 if kind == "gemma3" else 4
    return {
        "architectures": [f"Gemma{version}ForConditionalGeneration"],
        "model_type": f"gemma{version}",
        "text_config": TINY | SETTINGS[kind] | changes | {"model_type": f"gemma{version}_text"},
    }


def write_gemma(folder, kind, **changes):
    """A text model, which is what transformers runs for the reference."""
    settings = json.loads(json.dumps(SETTINGS[kind] | changes))  # transformers edits what it is given
    write_checkpoint(folder, "gemma3_text" if kind == "gemma3" else "gemma4_text", **settings)
    if kind != "gemma3":
        edit_tensors(folder, _conditioned)
    return folder


def _conditioned(tensors):
    """Gemma 4's tensors at sizes for which a comparison means something, at any depth and head size."""
    changed = {}
    for name, tensor in tensors.items():
        if name.endswith("layer_scalar"):  # the product of four is near 1, so the residual can't overflow
            changed[name] = torch.tensor([0.5 + 0.375 * (int(name.split(".")[2]) % 4)])
        elif name.endswith("k_norm.weight"):
            # Scores are not scaled. With a weight near 1 each softmax would pick one key, and bfloat16's
            # rounding alone would move the logits by a third.
            changed[name] = (tensor * len(tensor) ** -0.5).bfloat16().float()
        elif name.endswith("router.scale"):  # the model divides by this, which would leave all experts tied
            changed[name] = (tensor * len(tensor) ** 0.5).bfloat16().float()
    return tensors | changed


def publish(twin, folder, kind, **changes):
    """Copy a text model behind its wrapper's prefix, beside tensors that a text model has no use for."""
    shutil.copytree(twin, folder)
    (folder / "config.json").write_text(json.dumps(published_config(kind, **changes)))
    if kind == "gemma3":
        prefix = "language_model.model."
        idle = ["vision_tower.vision_model.post_layernorm.weight", "multi_modal_projector.norm.weight"]
    else:
        prefix = "model.language_model."
        idle = [f"model.{part}.proj.weight" for part in ("vision_tower", "embed_vision", "audio_tower")]
    if kind == "e2b":
        idle += [f"{prefix}layers.4.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")]

    def wrapped(tensors):
        named = {prefix + name.removeprefix("model."): one for name, one in stacked_experts(tensors).items()}
        return named | {name: torch.ones(4) for name in idle}

    edit_tensors(folder, wrapped)
    return folder


def separate_experts(tensors):
    """The same tensors with each expert's matrices on their own, as quantisers store them."""
    separate = {name: tensor for name, tensor in tensors.items() if tensor.dim() != 3}
    for name in tensors.keys() - separate.keys():
        module, _, stack = name.rpartition(".")
        parts = stack.removesuffix("_proj").split("_")
        for expert, matrices in enumerate(tensors[name]):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                separate[f"{module}.{expert}.{part}_proj.weight"] = matrix.clone()
    return separate
