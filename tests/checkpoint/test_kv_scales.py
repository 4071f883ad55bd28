"""An FP8 KV cache uses the checkpoint's scales."""

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.distributed.group import Group
from minisgl.layers.mixers.attention import Attention
from minisgl.models.decoder import Decoder
from minisgl.worker.runtime import choose_runtime
from tests.checkpoints import write_checkpoint
from tests.reference import errors_against_float32, random_prompts, run_and_record

SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 512, "max_running_requests": 4}
GAINS = torch.tensor([[2.0**12, 2.0**17], [2.0**16, 2.0**11]])  # of each head's keys, and of its values


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), "llama", **SHAPE)


def write_magnified(folder, scales):
    """The same function as `plain`, with keys and values far beyond 448, and these tensors in each layer."""
    file = write_checkpoint(folder, "llama", **SHAPE) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    for layer in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        q, k, v, o = (tensors[f"{layer}.{letter}_proj.weight"] for letter in "qkvo")
        k.view(2, -1).mul_(GAINS[0, :, None])
        q.view(2, -1).div_(GAINS[0, :, None])
        v.view(2, -1).mul_(GAINS[1, :, None])
        o.view(len(o), 2, -1).div_(GAINS[1, :, None])
        tensors |= {f"{layer}.{name}": scale.clone() for name, scale in scales.items()}
    safetensors.torch.save_file(tensors, file)
    return folder


def error_against(twin, folder):
    prompts = random_prompts([40, 3])
    recorded = run_and_record(Config(str(folder), **SMALL, kv_cache_dtype="fp8"), prompts, [4, 4])
    return errors_against_float32(twin, prompts, *recorded)[0]


def held_scales(folder, group=None, kv_cache_dtype="fp8"):
    config = Config(str(folder), **SMALL, kv_cache_dtype=kv_cache_dtype)
    checkpoint = open_checkpoint(config)
    runtime = choose_runtime(config, checkpoint.spec, group or Group(), WeightFiles(checkpoint))
    scales = Decoder(checkpoint.spec, runtime).mixers[1].kv_scales
    return scales if scales is None else scales.tolist()


def test_scales_keep_large_keys_and_values_from_saturating(plain, tmp_path):
    by_head = {"k_scale": GAINS[0].view(2, 1, 1), "v_scale": GAINS[1].view(2, 1, 1)}
    scaled, unscaled = write_magnified(tmp_path / "scaled", by_head), write_magnified(tmp_path / "bare", {})
    rounding = error_against(plain, plain)
    assert error_against(plain, scaled) == pytest.approx(rounding, rel=1e-3)
    assert error_against(plain, unscaled) > 5 * rounding
    for rank, head in enumerate([0, 0, 1, 1]):
        assert held_scales(scaled, Group(rank, 4)) == GAINS[:, head, None].tolist()
    assert held_scales(scaled, kv_cache_dtype="auto") is None
    assert held_scales(unscaled) is None


def test_a_layer_that_reads_anothers_cache_takes_that_layers_scales(tmp_path):
    folder = write_magnified(tmp_path, {"k_scale": GAINS[0], "v_scale": GAINS[1]})
    config = Config(str(folder), **SMALL, kv_cache_dtype="fp8")
    checkpoint = open_checkpoint(config)
    runtime = choose_runtime(config, checkpoint.spec, Group(), WeightFiles(checkpoint))
    spec = replace(checkpoint.spec.layers[1].mixer, kv_from=1)
    reader = Attention("model.layers.12.self_attn", spec, checkpoint.spec.hidden_size, 1e-6, runtime)
    assert reader.kv_scales.tolist() == GAINS.tolist()


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": [3.0], "v_scale": [0.5]}, [[3, 3], [0.5, 0.5]]),
        ({"k_proj.k_scale": 3.0, "v_proj.v_scale": 0.5}, [[3, 3], [0.5, 0.5]]),
        ({"k_proj.output_scale": [3.0], "v_proj.output_scale": [0.5]}, [[3, 3], [0.5, 0.5]]),
        ({"kv_scale": 3.0}, [[3, 3], [3, 3]]),
        ({"k_scale": 1.0, "v_scale": 1.0}, None),
    ],
)
def test_every_spelling_is_read(tmp_path, scales, expected):
    tensors = {name: torch.tensor(scale, dtype=torch.bfloat16) for name, scale in scales.items()}
    assert held_scales(write_magnified(tmp_path, tensors)) == expected


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 2.0}, "lacks the tensor model.layers.0.self_attn.v_scale"),
        ({"k_scale": [2.0] * 3, "v_scale": 2.0}, r"k_scale is F32 \[3\], but .* 2 KV heads"),
        ({"kv_scale": 2}, "kv_scale is I64"),
        ({"k_scale": 2.0, "v_scale": [1.0, 0.0]}, "v_scale holds .* positive"),
        ({"kv_scale": float("inf")}, "kv_scale holds .* finite"),
    ],
)
def test_a_bad_scale_is_refused_by_name(tmp_path, scales, message):
    folder = write_magnified(tmp_path, {name: torch.tensor(scale) for name, scale in scales.items()})
    with pytest.raises(StartupError, match=message):
        held_scales(folder)
