"""Gemma 4's quantised experts load if they are stored one by one, and are refused as such in a stack."""

import json
import re

import pytest
import torch

from minisgl import LLM, StartupError
from minisgl.distributed.group import Group
from minisgl.layers.weights import Matrix
from tests.check.test_check import SHORT, UNCHECKED, check, mean_errors  # noqa: F401 (a fixture)
from tests.checkpoint.test_float_formats import FORMATS, SMALL, as_on_a_gpu, assert_equals_twin
from tests.checkpoints import edit_json, edit_tensors, stacked_experts
from tests.int4_packing import pack_checkpoint
from tests.models.gemma_files import published_config, write_gemma

pytestmark = pytest.mark.slow
WIDTH = 96
PACKERS = {
    "int4": lambda twin: pack_checkpoint(twin, "compressed-tensors", 32, False),
    **{name: FORMATS[name] for name in ("nvfp4", "respelt_nvfp4", "fp8_channel")},
}


def one_by_one(tensors):
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        module, _, projections = name.removesuffix("_proj").rpartition(".")
        parts = projections.split("_")
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}_proj.weight"] = rows.clone()
    return tensors


def write_pair(root, name):
    """The twin has stacks, which is all that transformers reads. The quantised model is wrapped."""
    edit_tensors(twin := write_gemma(root / "twin", "moe", moe_intermediate_size=WIDTH), one_by_one)
    folder = PACKERS[name](twin)
    edit_tensors(twin, stacked_experts)
    edit_tensors(
        folder,
        lambda tensors: {key.replace("model.", "model.language_model."): one for key, one in tensors.items()},
    )
    settings = json.loads((folder / "config.json").read_text())
    edit_json(
        folder / "config.json",
        remove=settings.keys() - {"quantization_config"},
        **published_config("moe", moe_intermediate_size=WIDTH),
    )
    return twin, folder


@pytest.mark.parametrize("name", PACKERS)
def test_experts_one_by_one_equal_their_twin_and_stay_packed_in_uneven_shards(tmp_path, name):
    twin, folder = write_pair(tmp_path, name)
    assert_equals_twin(twin, folder)
    for rank, width in enumerate((64, 32)):
        matrices = [one for one in as_on_a_gpu(folder, Group(rank, 2)).modules() if isinstance(one, Matrix)]
        experts = [one for one in matrices if ".experts." in one.pieces[0].name]
        assert {(len(one.pieces[0].shard), torch.is_tensor(one.tensors)) for one in experts} == {
            (width, False)
        }


def test_check_hands_transformers_stacks(check, tmp_path):  # noqa: F811
    status, report = check(write_pair(tmp_path, "nvfp4")[1], f"{SHORT} --dtype float32 --device cpu")
    assert status == 0 and max(mean_errors(report)) < 1e-4 and UNCHECKED in report


@pytest.mark.parametrize("name", ["nvfp4", "respelt_nvfp4"])
def test_a_quantised_stack_is_refused_as_such(tmp_path, name):
    edit_tensors(
        folder := write_pair(tmp_path, name)[1],
        lambda tensors: stacked_experts({key: torch.atleast_1d(one) for key, one in tensors.items()}),
    )
    with pytest.raises(StartupError, match=r"layers\.0\.experts in quantised stacks, .* one by one"):
        LLM(folder, **SMALL)
