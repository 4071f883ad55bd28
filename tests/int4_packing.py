"""Has outside packages rewrite a checkpoint in 4-bit integers, and unpack it again for its twin.

compressed-tensors writes its own format. auto-round, of the `packers` extra, writes AWQ and GPTQ.
"""

import shutil

import pytest
import safetensors.torch
import torch

from tests.checkpoints import edit_json

STAY_FLOATS = ("embed_tokens", "lm_head", "gate.", "in_proj_a", "in_proj_b", "visual")


def arguments(group, symmetric):
    strategy = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    return {"num_bits": 4, "type": "int", "symmetric": symmetric, **strategy}


def settings_of(format, group, symmetric):
    if format == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": not symmetric}
    if format.startswith("gptq"):
        return {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": group,
            "sym": symmetric,
            "checkpoint_format": format,
        }
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments(group, symmetric)}}
    return {
        "quant_method": format,
        "format": "pack-quantized",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def pack(weight, format, group, symmetric):
    """Returns a matrix's tensors by the ends of their names, and the floats that they unpack to."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=arguments(group, symmetric))
    groups = weight.unflatten(1, (-1, weight.shape[1] if group == -1 else group))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    scales = scales.bfloat16().half().float()  # so that every dtype holds the same scales
    if format != "compressed-tensors":
        return _by_auto_round(weight, scales, zeros.int() + 8, format, group)
    stored = Compressor.compress(
        {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme
    )
    return stored, Compressor.decompress(stored, scheme)["weight"]


def _by_auto_round(weight, scales, zeros, format, group):
    pytest.importorskip("auto_round")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    n, k = weight.shape
    linear = torch.nn.Linear(k, n, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    if format == "awq":
        layer = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T, "cpu")
        floats = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, layer.group_size)
        return layer.state_dict(), floats.T
    layer = (qlinear_torch_zp if format == "gptq" else qlinear_torch).QuantLinear(
        4, group, k, n, False, g_idx=True
    )
    layer.device = "cpu"  # version 2 reads it, and never sets it
    layer.pack(linear, scales, zeros, device="cpu")
    stored = dict(layer.state_dict())
    del layer.g_idx  # with it, the layer works only if N is at most K
    return stored, layer.float()(torch.eye(k)).T


def pack_checkpoint(twin, format, group, symmetric, special=None):
    """Returns the new folder. `twin` is changed to match it.

    `special` gives another group size to the matrices whose names have some part, or None for floats.
    """
    folder = shutil.copytree(twin, twin.with_name(f"{twin.name}-{format}"))
    floats, stored = safetensors.torch.load((twin / "model.safetensors").read_bytes()), {}
    sizes = dict.fromkeys(STAY_FLOATS) | (special or {})
    for name, weight in floats.items():
        size = next((size for part, size in sizes.items() if part in name), group)
        if weight.dim() != 2 or size is None:
            stored[name] = weight
            continue
        tensors, floats[name] = pack(weight, format, size, symmetric)
        stored |= {name.removesuffix("weight") + end: tensor for end, tensor in tensors.items()}
    for tensors, where in ((floats, twin), (stored, folder)):
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, where / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings_of(format, group, symmetric))
    return folder
