"""A tiny gpt-oss in its published spelling, and its twin of floats, which transformers unpacks."""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_json, edit_tensors, write_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
# The limit is low enough to clamp often. Two or four ranks can't share the width's five groups evenly.
GPT_OSS = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "intermediate_size": 160,
    "sliding_window": 12,
    "swiglu_limit": 1.25,
}


def write_gpt_oss(root, **sizes):
    """Returns the folders of the twin and of the MXFP4 checkpoint."""
    rope = YARN | {"rope_theta": 150000.0}
    twin = write_checkpoint(root / "twin", "gpt_oss", **GPT_OSS | sizes, rope_parameters=rope)
    generator, packed = torch.Generator().manual_seed(0), {}

    def redraw(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, k, n = tensors[name].shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), generator=generator, dtype=torch.uint8)
            top = 127 - k.bit_length() // 2  # outputs come out about as large as the inputs
            scales = torch.randint(top - 3, top, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            tensors[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
        return tensors

    edit_tensors(twin, redraw)
    folder = shutil.copytree(twin, root / "mxfp4")
    edit_tensors(
        folder,
        lambda tensors: (
            {name: one.bfloat16() for name, one in tensors.items() if f"{name}_blocks" not in packed} | packed
        ),
    )
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(
        folder / "config.json",
        remove=["rope_parameters", "dtype", "swiglu_alpha"],
        rope_scaling=YARN,
        rope_theta=150000,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": floats},
    )
    return twin, folder
