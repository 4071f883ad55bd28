"""A model whose layers have several shapes gets a backend for each."""

import dataclasses

import pytest
import torch

from minisgl import StartupError
from minisgl.attention import selection
from minisgl.attention.backend import AttentionShape
from minisgl.attention.torch_backend import TorchBackend
from minisgl.config import Config

SMALL = AttentionShape(4, 2, 64, 0.2, 256, torch.float32, torch.device("cpu"))
LARGE = dataclasses.replace(SMALL, kv_heads=1, head_dim=512, scale=1.0)


def choose(monkeypatch, page_sizes):
    """`page_sizes` has the only one that a shape's backend can read. The others read any."""

    def make_backend(_, shape, does_prefill):
        backend = TorchBackend(shape)
        backend.page_size_for = lambda wanted, decoding: page_sizes.get(shape, wanted)
        return backend

    monkeypatch.setattr(selection, "_make_backend", make_backend)
    return selection.choose_mixer_backends(Config("any"), [SMALL, LARGE, SMALL])


@pytest.mark.parametrize(("page_sizes", "taken"), [({}, 16), ({SMALL: 256}, 256), ({LARGE: 8}, 8)])
def test_they_take_a_page_size_that_all_can_read(monkeypatch, page_sizes, taken):
    first, second, third = choose(monkeypatch, page_sizes)
    assert first is third and (first.decode.scale, second.decode.scale) == (0.2, 1.0)
    assert first.page_size == second.page_size == taken


def test_without_one_they_are_refused(monkeypatch):
    with pytest.raises(StartupError, match="no page size that suits all"):
        choose(monkeypatch, {SMALL: 256, LARGE: 64})
