"""What a checkpoint holds beyond the config's network, and how its files are read."""

import json
import logging
import os
import shutil
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights import loader, weight_files
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint
from minisgl.distributed.group import Group
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Decoder
from minisgl.worker.worker import Worker
from tests.checkpoints import MOE, edit_json, write_checkpoint

LAYER = "model.layers.0"
INDEX, NORM = "model.safetensors.index.json", "model.norm.weight"
CHANGED = "has changed since minisgl started"


def built(folder, group=None):
    checkpoint = open_checkpoint(Config(str(folder)))
    runtime = Runtime(torch.device("cpu"), torch.float32, group or Group())
    return Decoder(checkpoint.spec, runtime), WeightFiles(checkpoint)


def add_tensors(folder, *names, shard="model.safetensors", size=1):
    file = folder / shard
    tensors = safetensors.torch.load(file.read_bytes()) | {name: torch.ones(size) for name in names}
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


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("pre_quant_scale", f"has {LAYER}.mlp.up_proj.pre_quant_scale, but"),
        ("weight_scale", f"{LAYER}.mlp.up_proj.weight holds floats, and yet has a scale beside it"),
    ],
)
def test_a_scale_that_would_not_be_applied_is_refused(tmp_path, name, error):
    add_tensors(write_checkpoint(tmp_path), f"{LAYER}.mlp.up_proj.{name}")
    with pytest.raises(StartupError, match=error):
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


@pytest.mark.parametrize(("elements_per_entry", "openings"), [(2**16, {1}), (2**9, set(range(3, 10)))])
def test_a_file_is_not_opened_for_each_expert_nor_kept_mapped(
    tmp_path, monkeypatch, elements_per_entry, openings
):
    model, files = built(write_checkpoint(tmp_path, "qwen3_moe", **MOE))
    opened = []
    monkeypatch.setattr(weight_files, "_ELEMENTS_PER_ENTRY", elements_per_entry)
    monkeypatch.setattr(
        weight_files, "safe_open", lambda *given: opened.append(given) or safetensors.safe_open(*given)
    )
    loader.load_weights(model, files)
    assert len(files.headers) == 101
    assert len(opened) in openings
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.fixture
def sharded(tmp_path):
    """A folder, and its index's map."""
    write_checkpoint(tmp_path, max_shard_size="200KB")
    return tmp_path, json.loads((tmp_path / INDEX).read_text())["weight_map"]


def test_the_index_decides_between_copies_of_a_tensor(sharded):
    folder, shards = sharded
    norms = [name for name in shards if name.endswith("norm.weight")]
    right = {name: safetensors.torch.load((folder / shards[name]).read_bytes())[name] for name in norms}
    assert min(shards.values()) < shards[NORM] < max(shards.values())  # stale copies come before and after
    for shard in set(shards.values()):
        add_tensors(
            folder, *(name for name in norms if shards[name] != shard), shard=shard, size=len(right[NORM])
        )
    files = built(folder)[1]
    assert all(torch.equal(files.read(name), right[name]) for name in norms)


def test_a_tensor_on_which_the_index_and_the_shards_disagree(sharded):
    folder, shards = sharded
    other = min(set(shards.values()) - {shards[NORM]})
    edit_json(folder / INDEX, weight_map=shards | {NORM: other})
    with pytest.raises(StartupError, match=f"assigns {NORM} to {other}, but it is in {shards[NORM]}"):
        loader.check_weights(*built(folder))
    edit_json(folder / INDEX, weight_map={name: shard for name, shard in shards.items() if name != NORM})
    loader.check_weights(*built(folder))  # a single copy needs no entry
    for shard in set(shards.values()):
        add_tensors(folder, "model.rotary_emb.inv_freq", shard=shard)
    loader.check_weights(*built(folder))  # nor do copies that are never read
    add_tensors(folder, NORM, shard=other)
    with pytest.raises(StartupError, match=f"{NORM} is in both"):
        loader.check_weights(*built(folder))


def change_one_byte(file):
    """One that is not sampled."""
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    file.with_suffix(".new").write_bytes(content)
    file.with_suffix(".new").replace(file)


def overwrite_one_tensor_keeping_the_time(file):
    before, content = file.stat(), file.read_bytes()
    norm = safetensors.torch.load(content)[NORM].numpy().tobytes()
    with file.open("r+b") as opened:
        opened.seek(content.index(norm))
        opened.write(bytes(len(norm)))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def point_the_link_elsewhere(file):
    before, other = file.stat(), shutil.copytree(file.parent, file.parent.with_name("other"))
    change_one_byte(other / file.name)
    os.utime(other / file.name, ns=(before.st_atime_ns, before.st_mtime_ns))
    file.parent.unlink()
    file.parent.symlink_to(other)


each_change = pytest.mark.parametrize(
    "change", [change_one_byte, overwrite_one_tensor_keeping_the_time, point_the_link_elsewhere, Path.unlink]
)


@pytest.fixture
def linked(tiny_llama, tmp_path):
    (tmp_path / "current").symlink_to(shutil.copytree(tiny_llama, tmp_path / "first"))
    return tmp_path / "current"


@each_change
@pytest.mark.parametrize("is_draft", [False, True])
def test_a_later_worker_refuses_other_weights(tiny_llama, linked, change, is_draft):
    draft = {"speculative_algorithm": "draft", "speculative_draft_model_path": str(linked)}
    config = Config(str(tiny_llama), **draft) if is_draft else Config(str(linked))
    checkpoint = msgspec.json.decode(msgspec.json.encode(open_checkpoint(config)), type=Checkpoint)
    change(file := linked / "model.safetensors")
    with pytest.raises(StartupError, match=f"{file} {CHANGED}|can't read {file}"):
        Worker(config, checkpoint, Group())


@each_change
@pytest.mark.parametrize("elements_per_entry", [1, 2**30], ids=["reopened", "kept open"])
def test_weights_that_change_while_they_load_are_refused(linked, monkeypatch, change, elements_per_entry):
    def changing_midway(pieces, _):
        yield from pieces[:3]
        change(linked / "model.safetensors")
        yield from pieces[3:]

    monkeypatch.setattr(weight_files, "_ELEMENTS_PER_ENTRY", elements_per_entry)
    monkeypatch.setattr(loader, "progress", changing_midway)
    with pytest.raises(StartupError, match=f"{CHANGED}|can't read"):
        loader.load_weights(*built(linked))


def test_a_changed_index_is_refused_but_a_change_of_mode_is_not(sharded):
    folder, shards = sharded
    checkpoint = open_checkpoint(Config(str(folder)))
    (folder / shards[NORM]).chmod(0o444)
    assert WeightFiles(checkpoint).dtype_of(NORM) == "F32"
    edit_json(folder / INDEX, weight_map={})
    with pytest.raises(StartupError, match=f"{INDEX} {CHANGED}"):
        WeightFiles(checkpoint)
