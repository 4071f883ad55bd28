"""Rewrites a checkpoint in a quantised format, beside a twin that holds the same numbers as floats."""

import itertools
import shutil

import safetensors.torch
import torch

from minisgl.layers.weights import weights_of, write_weight
from minisgl_kernels.gemm import quantised
from minisgl_kernels.gemm.four_bit import linear as four_bit
from tests.checkpoints import GLM, MINIMAX, edit_json, write_checkpoint

_STAY_FLOATS = ("embed_tokens", "lm_head", "gate.", "weights_proj", "in_proj_a", "in_proj_b", "visual")


def block_fp8(weight, size):
    """Scales differ widely from block to block, so that a wrong one shows."""
    blocks = [range(0, length, size) for length in weight.shape]
    scales, values = torch.empty(*map(len, blocks)), torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    floats = torch.empty_like(weight)
    for (i, top), (j, left) in itertools.product(*map(enumerate, blocks)):
        block = slice(top, top + size), slice(left, left + size)
        scales[i, j] = weight[block].abs().max() / 448 * (1 + (3 * i + j) % 5)
        values[block] = (weight[block] / scales[i, j]).to(values.dtype)
        floats[block] = values[block].float() * scales[i, j]
    return values, scales, floats


def int4(weight):
    groups = weight.unflatten(1, (-1, 128))
    scales = (groups.abs().amax(2) / 8).bfloat16()
    numbers = (groups / scales[..., None]).round().clamp(-8, 7)
    nibbles = numbers.flatten(1).long() % 16
    packed = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).view(torch.int8)
    return packed, scales, (numbers * scales[..., None]).flatten(1)


def quantise_checkpoint(twin, method="fp8", block=128, skip=()):
    """Returns the new folder. `twin` is changed to match it."""
    folder = shutil.copytree(twin, twin.with_name(f"{twin.name}-{method}"))
    floats, stored = safetensors.torch.load((twin / "model.safetensors").read_bytes()), {}
    for name, weight in floats.items():
        if weight.dim() != 2 or any(part in name for part in (*_STAY_FLOATS, *skip)):
            stored[name] = weight
            continue
        is_int4 = method == "w4afp8" and ".experts." in name
        stored[name], stored[f"{name}_scale_inv"], floats[name] = (
            int4(weight) if is_int4 else block_fp8(weight, block)
        )
        if is_int4:
            stored[name.rsplit(".", 2)[0] + ".w1.input_scale"] = torch.ones(1)
    for tensors, where in ((floats, twin), (stored, folder)):
        safetensors.torch.save_file(tensors, where / "model.safetensors", {"format": "pt"})
    blocks = {"weight_block_size": [block, block]} if method == "fp8" else {}
    edit_json(folder / "config.json", quantization_config={"quant_method": method, **blocks})
    return folder


def write_quantised_models(root):
    """Each family's twin and quantised folder. Blocks are partial, and two or four ranks cut through them."""
    wide = {"hidden_size": 128, "head_dim": 32}
    models = {
        "qwen3": (
            "fp8",
            {"hidden_size": 160, "intermediate_size": 300, "head_dim": 32},
            ["layers.0.self_attn.k_proj"],
        ),
        "minimax_m2": ("fp8", MINIMAX | wide | {"intermediate_size": 384}, []),
        "glm_moe_dsa": ("w4afp8", GLM | {"hidden_size": 128, "moe_intermediate_size": 384}, ["layers.0.mlp"]),
    }
    return {
        family: (
            twin := write_checkpoint(root / family, family, **sizes),
            quantise_checkpoint(twin, method, skip=skip),
        )
        for family, (method, sizes, skip) in models.items()
    }


def as_floats(matrix):
    module = four_bit if isinstance(matrix, four_bit.FourBit) else quantised
    return module.dequantise(matrix, torch.float32)


def held_pieces(model):
    """Each piece, and the memory that holds this rank's shard of it."""
    held = {}
    for weight in weights_of(model):
        write_weight(weight, lambda piece, _, part: held.update({piece: part}))
    return held
