"""Checkpoints in FP8, NVFP4 and MXFP4, packed by compressed-tensors or ModelOpt, and their twins in floats.

A packer takes a weight, and returns its module's tensors and the floats that the package reads back.
"""

import re
import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from tests.checkpoints import edit_json

PROJECTIONS = r".*layers\..*(_proj|in_proj_qkv|in_proj_z)$"
_LAYOUTS = {"NVFP4": "nvfp4-pack-quantized", "MXFP4": "mxfp4-pack-quantized", "FP8": "float-quantized"}


def _preset(name):
    scheme = pytest.importorskip("compressed_tensors.quantization").preset_name_to_scheme(name, ["Linear"])
    scheme.format = next(layout for start, layout in _LAYOUTS.items() if name.startswith(start))
    return scheme


def by_compressed_tensors(preset, weight):
    scheme = _preset(preset)
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (n, k), state = scheme.weights, weight.shape, {"weight": weight}
    height, width = args.block_structure or (n if args.strategy == "tensor" else 1, args.group_size or k)
    blocks = (
        F.pad(weight, (0, -k % width, 0, -n % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    )
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    overall = state.get("weight_global_scale")
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    state["weight_scale"] = scales.flatten() if args.strategy == "tensor" else scales
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    if overall is None:
        floats = compressor.decompress(stored, scheme)["weight"].float()
    else:  # `decompress` would round to bfloat16
        codes = unpack_fp4_from_uint8(stored["weight_packed"], n, k).float()
        floats = dequantize(codes, stored["weight_scale"].float(), args=args, global_scale=overall)
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        stored["input_scale" if overall is None else "input_global_scale"] = torch.full([1], 7.0)
    return stored, floats


def by_modelopt(algorithm, weight):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    if "NVFP4" in algorithm:
        packed, scales, overall = qtensor.NVFP4QTensor.quantize(weight, 16)
        floats = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
        stored = {"weight_scale": scales, "weight_scale_2": overall}
    else:
        packed, scales = qtensor.FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
        floats, stored = packed.dequantize(scale=scales), {"weight_scale": scales.squeeze()}
    return stored | {"weight": packed._quantized_data, "input_scale": torch.tensor(7.0)}, floats


def in_modelopts_names(algorithm, weight):
    """Stands in for `by_modelopt`, whose package is slow to import. Slow tests use the real one."""
    presets = {"FP8": "FP8", "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC"}
    stored, floats = by_compressed_tensors(presets.get(algorithm, "NVFP4A16"), weight)
    if "NVFP4" not in algorithm:
        return stored | {"weight_scale": stored["weight_scale"].squeeze()}, floats
    stored["weight"] = stored.pop("weight_packed")
    stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale").squeeze()
    return stored, floats


def pack(twin, packers):
    """Pack each module by its first matching pattern, in a new folder. `twin` gets the same weights."""
    folder = shutil.copytree(twin, twin.with_name(f"{twin.name}-packed"))
    floats, stored = safetensors.torch.load((twin / "model.safetensors").read_bytes()), {}
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        packer = next((one for pattern, one in packers.items() if re.match(pattern, module)), None)
        if packer and weight.dim() == 2:
            tensors, widened = packer(weight.float())
            floats[name] = widened.contiguous()
            stored |= {f"{module}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
        else:
            stored[name] = weight
    for tensors, where in ((floats, twin), (stored, folder)):
        safetensors.torch.save_file(tensors, where / "model.safetensors", {"format": "pt"})
    return folder


def compressed(twin, preset=None, **presets):
    """`preset` is for every projection. Or `presets` gives each preset a pattern of modules."""
    targets = {name: [f"re:{pattern}"] for name, pattern in presets.items()} or {preset: ["Linear"]}
    patterns = presets or {preset: PROJECTIONS}
    folder = pack(twin, {pattern: partial(by_compressed_tensors, name) for name, pattern in patterns.items()})
    groups = {name: _preset(name).model_dump(mode="json") | {"targets": targets[name]} for name in targets}
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[preset]["format"] if preset else "mixed-precision",
        "config_groups": groups,
        "ignore": ["lm_head", "re:.*gate$"] if preset else [],
    }
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def modelopt(twin, algorithm, packer=in_modelopts_names):
    """As older versions write it, with nothing in config.json."""
    folder = pack(twin, {PROJECTIONS: partial(packer, algorithm)})
    settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head", "*mlp.gate"]}
    edit_json(folder / "hf_quant_config.json", quantization=settings)
    return folder


def modelopt_mixed(twin, packer=in_modelopts_names):
    """As NVIDIA's Qwen3.6: FP8 in the mixers, and NVFP4 in all experts and the head."""
    algorithms = {rf"(?=.*_attn\.){PROJECTIONS}": "FP8", f"{PROJECTIONS}|lm_head": "W4A16_NVFP4"}
    folder = pack(twin, {pattern: partial(packer, one) for pattern, one in algorithms.items()})
    layers = {
        re.sub(r"(\.experts)\..*|\.weight_scale$", r"\1", name): {"quant_algo": "FP8"}
        if "_attn." in name
        else {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        for name in safetensors.safe_open(folder / "model.safetensors", "pt").offset_keys()
        if name.endswith(".weight_scale")
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["mtp*"]}
    edit_json(folder / "config.json", quantization_config=settings | {"quant_method": "modelopt"})
    return folder


def plain_fp8(twin, preset, scale_name):
    def packer(weight):
        stored, floats = by_compressed_tensors(preset, weight)
        stored[scale_name] = stored.pop("weight_scale").squeeze()
        return stored, floats

    settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    edit_json((folder := pack(twin, {PROJECTIONS: packer})) / "config.json", quantization_config=settings)
    return folder
