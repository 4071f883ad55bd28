"""The plan needs only a config, and what can't fit is refused with a flag that would."""

import re
import shutil
import subprocess
import sys

import pytest
import safetensors.torch

from benchmarks.large_models import config_of
from benchmarks.shapes import SHAPES, hf_config
from minisgl import LLM, StartupError
from minisgl.checkpoint.checkpoint import find_on_disk, read_spec
from minisgl.cli import parse_flags
from minisgl.config import Config
from minisgl.dry_run import dry_run
from minisgl.worker.memory.dry_run import plan_without_loading
from minisgl.worker.memory.plan import GIB
from tests.checkpoints import edit_json, write_checkpoint
from tests.quantising import quantise_checkpoint
from tests.servers import ROOT
from tests.typed_lines import LINES


@pytest.fixture
def only_a_config(tmp_path):
    edit_json(tmp_path / "config.json", **hf_config(SHAPES["qwen3-8b"]))
    return tmp_path


def plan(folder, flags):
    config = parse_flags([str(folder), "--dry-run", *flags.split()])
    return plan_without_loading(config, read_spec(config), find_on_disk(config))


def test_the_command_prints_a_table(only_a_config):
    command = [
        sys.executable,
        "-m",
        "minisgl",
        only_a_config,
        "--dry-run",
        "--gpu-memory-gib",
        "80",
        "--tp",
        "2",
    ]
    table = subprocess.check_output(command, text=True)
    assert re.findall(r"^  (\w+)", table, re.MULTILINE) == [
        *plan(only_a_config, "--gpu-memory-gib 80").parts,
        "total",
    ]
    assert "weights        7.63 GiB" in table


def test_it_is_the_plan_that_a_real_start_makes(tiny_llama):
    with LLM(tiny_llama, device="cpu") as llm:
        assert llm._engine.executor.memory == plan(tiny_llama, "--device cpu")


def test_matrices_that_a_quantised_checkpoint_keeps_as_floats_count_so(tmp_path):
    floats = write_checkpoint(tmp_path / "floats", hidden_size=128, intermediate_size=128)
    folder, flags = quantise_checkpoint(floats, skip=["_proj"]), "--gpu-memory-gib 80 --dtype bfloat16"
    unquantised = plan(floats, flags).parts["weights"]
    assert plan(folder, flags).parts["weights"] == unquantised
    (folder / "model.safetensors").unlink()
    assert plan(folder, flags).parts["weights"] < unquantised


def rename_tensors(folder):
    tensors = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file({f"backbone.{name}": one for name, one in tensors.items()}, file)


def say_modelopt(folder, method="W4A8_AWQ"):
    edit_json(
        folder / "hf_quant_config.json", quantization={"quant_algo": method, "kv_cache_quant_algo": "FP8"}
    )


def lose_a_shard(folder):
    shards = {"lm_head.weight": "lost.safetensors", "model.norm.weight": "model.safetensors"}
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)


FAULTS = {
    "lacks the tensor": rename_tensors,
    "ModelOpt's quant_algo 'W4A8_AWQ'": say_modelopt,
    "lost.safetensors is missing": lose_a_shard,
    "the config calls for": lambda folder: edit_json(folder / "config.json", intermediate_size=32),
    "damaged or cut short": lambda folder: (folder / "model.safetensors").write_bytes(b"version https"),
    "as safetensors": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "has no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer.json": lambda folder: (folder / "tokenizer.json").write_text("{"),
    "generation_config.json": lambda folder: edit_json(folder / "generation_config.json", top_p=7),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_dry_run_fails_as_the_start_does(tiny_llama, tmp_path, words):
    FAULTS[words](folder := shutil.copytree(tiny_llama, tmp_path / "model"))
    with pytest.raises(StartupError, match=words) as start:
        LLM(folder, device="cpu", num_pages=64)
    with pytest.raises(StartupError) as dry:
        dry_run(Config(str(folder), device="cpu", num_pages=64, dry_run=True))
    assert str(dry.value) == str(start.value)


def test_modelopts_file_is_heeded_without_the_weights(only_a_config):
    say_modelopt(only_a_config, None)  # floats, with scales for the cache
    floats = plan(only_a_config, "--gpu-memory-gib 80")
    say_modelopt(only_a_config)
    with pytest.raises(StartupError, match="ModelOpt's quant_algo 'W4A8_AWQ'"):
        plan(only_a_config, "--gpu-memory-gib 80")
    say_modelopt(only_a_config, "NVFP4")
    packed = plan(only_a_config, "--gpu-memory-gib 80")
    assert packed != floats and plan(only_a_config, "--gpu-memory-gib 80 --dummy-weight") == packed


def test_a_stored_head_counts_though_the_config_ties_it(tmp_path):
    untied = plan(write_checkpoint(tmp_path, tie_word_embeddings=False), "--gpu-memory-gib 80 --tp 2")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert plan(tmp_path, "--gpu-memory-gib 80 --tp 2").parts["weights"] == untied.parts["weights"]


def test_a_huge_context_with_many_slots_is_capped_and_fits(only_a_config, caplog):
    flags = (
        "--gpu-memory-gib 80 --memory-ratio .85 --max-seq-len-override 1048576 --max-running-requests 4096"
    )
    made = plan(only_a_config, flags)
    assert sum(made.parts.values()) <= 0.85 * 80 * GIB
    assert made.capacity.max_seq_len == made.capacity.num_pages * 16 < 1048576
    assert "The context is capped from 1048576" in caplog.text


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ("--gpu-memory-gib 12", "--tp"),
        ("--gpu-memory-gib 24 --memory-ratio 0.5", "--memory-ratio"),
        ("--gpu-memory-gib 24 --num-pages 1000000", "--num-pages"),
    ],
)
def test_the_advice_of_a_refusal_works(only_a_config, flags, flag):
    with pytest.raises(StartupError, match=r"not enough memory: weights 15\.26 \+ buffers") as refusal:
        plan(only_a_config, flags)
    advice = re.search(f"; ({flag} [\\d.]+)", str(refusal.value))[1]
    assert plan(only_a_config, f"{flags} {advice}").capacity.num_pages > 0


def test_a_dry_run_that_is_too_large_for_a_laptop_points_to_planning_for_a_gpu(only_a_config):
    with pytest.raises(StartupError, match="--gpu-memory-gib plans for a GPU"):
        plan(only_a_config, "--device cpu --num-pages 100000000")


def test_a_dry_run_names_the_draft_that_it_cannot_read(only_a_config):
    with pytest.raises(StartupError, match=r"^--speculative-draft-model-path: "):
        plan(only_a_config, f"--speculative-algorithm draft --speculative-draft-model-path {only_a_config}/x")


@pytest.mark.parametrize(
    ("name", "ranks", "card_gib", "context"),
    [("minimax-m2", 4, 131, 196_608), ("glm-5.2", 8, 140, 1_048_576)],
)
def test_a_large_model_fits_with_its_whole_context(tmp_path, name, ranks, card_gib, context):
    edit_json(tmp_path / "config.json", **config_of(name))
    made = plan(tmp_path, LINES[name].format(path=tmp_path, ranks=ranks) + f" --gpu-memory-gib {card_gib}")
    assert sum(made.parts.values()) <= 0.85 * card_gib * GIB
    assert f"context {context}" in str(made)


RECIPES = re.findall(
    r"^\| [^|]+ \| [^|]+ \| ([\d.]+)[^|]* \| `minisgl \S+([^`]*)` \| ([\d,]+) \| `(.+)` \|$",
    (ROOT / "docs/recipes.md").read_text(),
    re.MULTILINE,
)


@pytest.mark.parametrize(("card_gib", "flags", "context", "shape"), RECIPES)
def test_a_recipe_fits_with_the_context_that_it_promises(tmp_path, card_gib, flags, context, shape):
    assert len(RECIPES) == (ROOT / "docs/recipes.md").read_text().count("| `minisgl ")
    edit_json(tmp_path / "config.json", **hf_config(SHAPES[shape]) if shape in SHAPES else config_of(shape))
    assert f"{plan(tmp_path, f'{flags} --gpu-memory-gib {card_gib}').capacity.max_seq_len:,}" == context


def test_another_cards_size_needs_a_dry_run():
    with pytest.raises(StartupError, match="--gpu-memory-gib needs --dry-run"):
        Config("any", gpu_memory_gib=80)
