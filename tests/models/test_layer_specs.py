"""Layers are built as their specs say, also where no family of today's asks for it."""

import msgspec
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from benchmarks.large_models import config_of
from minisgl.attention import long_prompts, selection
from minisgl.attention.triton_backend import TritonBackend
from minisgl.checkpoint import checkpoint
from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec
from minisgl.models.families import model_spec
from tests.checkpoints import write_checkpoint
from tests.reference import errors_against_float32, random_prompts, run_and_record

PROMPTS = random_prompts([3, 20])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and its copy in which queries are a quarter as large."""
    twin, own = (write_checkpoint(tmp_path_factory.mktemp(name)) for name in ("twin", "own"))
    tensors = load_file(twin / "model.safetensors")
    save_file(
        {name: tensor / 4 if "q_proj" in name else tensor for name, tensor in tensors.items()},
        own / "model.safetensors",
    )
    return twin, own


def change_mixers(monkeypatch, change):
    def changed(config):
        spec = model_spec(config)
        layers = (replace(layer, mixer=change(at, layer.mixer)) for at, layer in enumerate(spec.layers))
        return replace(spec, layers=tuple(layers))

    monkeypatch.setattr(checkpoint, "model_spec", changed)


def error_of(folder, twin, **flags):
    config = Config(str(folder), "float32", device="cpu", num_pages=64, max_running_requests=2, **flags)
    return errors_against_float32(twin, PROMPTS, *run_and_record(config, PROMPTS, [2, 2]))[0]


@pytest.mark.parametrize("backend", ["torch", "invariant", "triton"])
def test_a_larger_scale_makes_up_for_smaller_queries(folders, monkeypatch, backend):
    twin, own = folders
    change_mixers(monkeypatch, lambda _, mixer: replace(mixer, scale=4 * mixer.scale))
    if backend == "triton":
        monkeypatch.setattr(selection, "_make_backend", lambda _, shape, does_prefill: TritonBackend(shape))
        monkeypatch.setattr(long_prompts, "is_long", lambda count, *_: count >= 16)
    assert error_of(own, twin, deterministic=backend == "invariant") < 1e-5


def test_each_layer_rotates_by_its_own_rope(folders, monkeypatch):
    twin, _ = folders

    def error_with_later_thetas(factor):
        def change(layer, mixer):
            return replace(mixer, rope=replace(mixer.rope, theta=mixer.rope.theta * factor**layer))

        change_mixers(monkeypatch, change)
        return error_of(twin, twin)

    assert error_with_later_thetas(1 + 1e-12) < 1e-5
    assert error_with_later_thetas(0.01) > 1e-3


@pytest.mark.parametrize("name", ["glm-5.2", "minimax-m2", "magistral-small"])
def test_a_spec_reaches_a_child_process_unchanged(name):
    spec = model_spec(config_of(name))
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec
