"""A tiny Magistral in Mistral's own files, beside a twin in transformers' format."""

import base64
import json
import re

import safetensors.torch

from tests.checkpoints import TINY, VOCAB, edit_json, write_checkpoint

# As in version 11, without the gaps. [THINK] and [/THINK] came with version 13.
CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
)
MERGED = (b"in", b"th", b" th", b"ink", b"think", b" the", b'{"', b'":', b"\xf0\x9f", b"  ")
THETA = 500.0
_LAYER_NAMES = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
_KINDS = {"weight": "weight", "weight_scale_inv": "qscale_weight", "activation_scale": "qscale_act"}
_OTHER_NAMES = {"model.embed_tokens": "tok_embeddings", "model.norm": "norm", "lm_head": "output"}


def write_tekken(folder, version=11):
    tokens = [*(bytes([byte]) for byte in range(256)), *MERGED]
    controls = [*CONTROLS, *(("[THINK]", "[/THINK]") if version >= 13 else ())]
    content = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": VOCAB,
            "default_num_special_tokens": VOCAB - len(tokens),
            "version": f"v{version}",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(controls)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


def write_mistral_files(folder):
    """The twin's folder and Mistral's, both inside `folder`."""
    rope = {"rope_type": "default", "rope_theta": THETA}
    twin = write_checkpoint(
        folder / "magistral-twin", "mistral", sliding_window=None, rms_norm_eps=1e-3, rope_parameters=rope
    )
    (own := folder / "magistral").mkdir()
    write_own_files(twin, own)
    return twin, own


def write_own_files(source, own, extra_tensors=(), **params):
    """Converts a tiny checkpoint whose norms' epsilon is 1e-3, and whose rope's theta is `THETA`."""
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    stored = dict(_as_mistral_stores(*item) for item in tensors.items()) | dict(extra_tensors)
    safetensors.torch.save_file(stored, own / "consolidated.safetensors")
    edit_json(
        own / "params.json",
        dim=TINY["hidden_size"],
        n_layers=TINY["num_hidden_layers"],
        hidden_dim=TINY["intermediate_size"],
        n_heads=TINY["num_attention_heads"],
        n_kv_heads=TINY["num_key_value_heads"],
        head_dim=TINY["head_dim"],
        norm_eps=1e-3,
        vocab_size=VOCAB,
        rope_theta=THETA,
        max_position_embeddings=TINY["max_position_embeddings"],
        **params,
    )
    write_tekken(own)


def _as_mistral_stores(name, weight):
    name, _, kind = name.rpartition(".")
    if name.endswith(("q_proj", "k_proj")) and kind == "weight":  # a head's two halves are interleaved
        weight = weight.unflatten(0, (-1, 2, TINY["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    in_layer = re.fullmatch(r"model\.(layers\.\d+)\.(.+)", name)
    stored = f"{in_layer[1]}.{_LAYER_NAMES[in_layer[2]]}" if in_layer else _OTHER_NAMES[name]
    is_bfloat16 = kind == "weight" and weight.dtype.itemsize > 1
    return f"{stored}.{_KINDS[kind]}", (weight.bfloat16() if is_bfloat16 else weight).contiguous()
