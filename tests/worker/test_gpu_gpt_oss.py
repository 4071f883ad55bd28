"""gpt-oss on a GPU, at its real widths and head size."""

import pytest
import torch

from tests.gpt_oss_files import write_gpt_oss
from tests.worker.test_gpu import SIZES, assert_agrees

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# All experts are chosen, or rounding would change the choice, and hide a fault in its noise.
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "hidden_size": 2880, "intermediate_size": 2880}
ATTENTION = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_gpt_oss(
        tmp_path_factory.mktemp("gpt-oss"), **SIZES | EXPERTS | ATTENTION | {"num_hidden_layers": 2}
    )


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"cuda_graph_max_bs": 0},
        {"deterministic": True},
        {"tensor_parallel_size": 4, "gpu_ids": "0,0,0,0"},
    ],
)
def test_mxfp4_agrees(folders, flags):
    assert_agrees(folders[1], twin=folders[0], **flags)


def test_floats_agree(folders):
    assert_agrees(folders[0])
