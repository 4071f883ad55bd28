"""What a checkpoint holds beyond the config's network, and how its files are read."""

import logging
from pathlib import Path

import pytest
import safetensors.torch
import torch

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.distributed.group import Group
from minisgl.layers.weights import Placement
from minisgl.models import loader, weight_files
from minisgl.models.checkpoint import open_checkpoint
from minisgl.models.decoder import Decoder
from minisgl.models.weight_files import WeightFiles
from tests.checkpoints import MOE, edit_json, write_checkpoint

LAYER = "model.layers.0"


def built(folder, group=None):
    checkpoint = open_checkpoint(Config(str(folder)))
    placement = Placement(torch.device("cpu"), torch.float32, group or Group())
    return Decoder(checkpoint.spec, placement), WeightFiles(checkpoint), None


def add_tensors(folder, *names):
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes()) | {name: torch.ones(1) for name in names}
    safetensors.torch.save_file(tensors, file)
    return folder


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(loader.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(loader.logger, "propagate", False)
    caplog.set_level(logging.WARNING, loader.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == loader.logger.name]


def test_biases_that_the_config_denies_are_refused(tmp_path, warnings):
    write_checkpoint(tmp_path, attention_bias=True)
    for rank in range(2):
        loader.check_weights(*built(tmp_path, Group(rank, 2)))
    assert warnings() == []
    edit_json(tmp_path / "config.json", attention_bias=False)
    with pytest.raises(StartupError, match=f"has {LAYER}.self_attn.k_proj.bias, but"):
        loader.check_weights(*built(tmp_path))


@pytest.mark.parametrize("name", ["pre_quant_scale", "weight_scale"])
def test_a_scale_that_would_not_be_applied_is_refused(tmp_path, name):
    add_tensors(write_checkpoint(tmp_path), f"{LAYER}.mlp.up_proj.{name}")
    with pytest.raises(StartupError, match=f"has {LAYER}.mlp.up_proj.{name}, but"):
        loader.check_weights(*built(tmp_path))


def test_whole_modules_are_left_out_with_a_warning_and_needless_tensors_without(tmp_path, warnings):
    needless = ("self_attn.rotary_emb.inv_freq", "self_attn.k_proj.k_scale", "mlp.up_proj.input_scale")
    add_tensors(write_checkpoint(tmp_path), *(f"{LAYER}.{name}" for name in needless))
    loader.check_weights(*built(tmp_path))
    assert warnings() == []
    add_tensors(tmp_path, "model.layers.2.eh_proj.weight", "model.layers.2.enorm.weight")
    loader.check_weights(*built(tmp_path))
    [warning] = warnings()
    assert "2 tensors" in warning
    assert "model.layers.2.eh_proj.weight" in warning


@pytest.mark.parametrize(("numbers_per_entry", "openings"), [(2**16, {1}), (2**9, set(range(3, 10)))])
def test_a_file_is_not_opened_for_each_expert_nor_kept_mapped(
    tmp_path, monkeypatch, numbers_per_entry, openings
):
    model, files, _ = built(write_checkpoint(tmp_path, "qwen3_moe", **MOE))
    opened = []
    monkeypatch.setattr(weight_files, "_NUMBERS_PER_ENTRY", numbers_per_entry)
    monkeypatch.setattr(
        weight_files, "safe_open", lambda *given: opened.append(given) or safetensors.safe_open(*given)
    )
    loader.load_weights(model, files, None)
    assert len(files.headers) == 101
    assert len(opened) in openings
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
