"""Rope's cosines and sines equal transformers' at the sizes of the published models."""

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from minisgl.core.model_spec import ProportionalScaling, RopeSpec, YarnScaling
from minisgl.layers.rope import Rope
from minisgl.layers.weights import Runtime

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


@pytest.mark.parametrize(
    ("spec", "parameters"),
    [
        (RopeSpec(64, 150000.0, YarnScaling(32, 4096, truncate=False)), YARN | {"truncate": False}),
        (RopeSpec(64, 150000.0, YarnScaling(32, 4096)), YARN),
        (RopeSpec(512, 1e6, ProportionalScaling(0.25)), PROPORTIONAL),
        (RopeSpec(20, 1e6, ProportionalScaling(0.25, 8)), PROPORTIONAL | {"factor": 8.0}),
    ],
)
def test_frequencies_and_scale_equal_transformers(spec, parameters):
    config = transformers.GptOssConfig(
        head_dim=spec.size, rope_parameters=parameters | {"rope_theta": spec.theta}
    )
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    rope = Rope(spec, Runtime(torch.device("cpu"), torch.float32))
    torch.testing.assert_close(rope.frequencies, frequencies, rtol=1e-6, atol=0)
    assert rope.scale == pytest.approx(scale)
