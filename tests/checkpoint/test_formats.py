"""What every weight format promises the loader and the layers."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.formats import awq, w4afp8
from minisgl.checkpoint.formats.block_fp8 import BlockFp8
from minisgl.checkpoint.formats.prepacked import cpu_floats
from minisgl.checkpoint.weights.loader import fill_at_random, load_weights
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core.quantisation import Scheme
from minisgl.distributed.group import Group
from minisgl.layers.linear import Linear
from minisgl.layers.weight_format import FLOATS, Piece
from minisgl.layers.weights import Matrix, Runtime, pieces_of, weight_bytes, weights_of, write_weight
from minisgl.models.decoder import Decoder
from minisgl.worker.runtime import choose_runtime
from minisgl_kernels.elementwise.activation import SILU
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.panels import Panels
from minisgl_kernels.gemm.quantised import Quantised, dequantise
from minisgl_kernels.selection import choose_kernels
from tests.checkpoints import write_checkpoint
from tests.quantising import as_floats, held_pieces

CPU = torch.device("cpu")
FORMATS = {
    "floats": lambda: FLOATS,
    "prepacked": lambda: cpu_floats(torch.float32),
    "fp8": lambda: BlockFp8((32, 64)),
    "int4": lambda: w4afp8.SignedInt4(Scheme("w4afp8", (1, 128))),
}


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_runs_the_whole_epilogue(name, invariant):
    runtime = Runtime(CPU, torch.float32, kernels=choose_kernels(invariant=invariant))
    matrix, floats = (
        Matrix([Piece("gate", (32, 128)), Piece("up", (32, 128))], FORMATS[name](), runtime),
        [],
    )
    generator = torch.Generator().manual_seed(0)

    def fill(piece, format, into):
        format.randomise(into, 0, 0.1, generator)
        floats.append(as_floats(into))

    write_weight(matrix, fill)
    inputs, gain, residual = (
        torch.randn(size, generator=generator) for size in [(11, 128), (128,), (11, 32)]
    )
    gate, up = (F.rms_norm(inputs, [128], gain, 1e-5) @ weight.T for weight in floats)
    linear, expected = Linear(matrix, None, runtime), residual + F.silu(gate) * up
    alone = linear.multiply(inputs[9:10], Epilogue(Norm(gain, 1e-5), SILU, residual[9:10].clone(), True))
    linear.multiply(inputs, Epilogue(Norm(gain, 1e-5), SILU, out=residual, accumulate=True))
    torch.testing.assert_close(residual, expected, rtol=1e-4, atol=1e-4)
    assert not invariant or torch.equal(alone[0], residual[9])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def built(folder, **flags):
    config = Config(str(folder), "float32", **flags)
    checkpoint = open_checkpoint(config)
    runtime = choose_runtime(config, checkpoint.spec, Group(), files := WeightFiles(checkpoint))
    return Decoder(checkpoint.spec, dataclasses.replace(runtime, device=CPU)), files


AS_ON_A_GPU = {"dry_run": True, "gpu_memory_gib": 80}


@pytest.mark.parametrize("flags", [{"device": "cpu"}, AS_ON_A_GPU, AS_ON_A_GPU | {"quantization": "fp8"}])
def test_loading_can_be_repeated_and_moves_nothing_that_a_graph_would_read(tied, flags):
    def values():
        return torch.cat([dequantise(part, torch.float32).flatten() for part in held_pieces(model).values()])

    def addresses():
        held = [weight.tensors for weight in weights_of(model)]
        tensors = [tensor for one in held for tensor in (one[:2] if isinstance(one, Quantised) else [one])]
        return [
            tensor.data_ptr() for tensor in tensors if not (isinstance(tensor, Panels) or tensor.is_mkldnn)
        ]

    model, files = built(tied, **flags)
    load_weights(model, files)
    first, where = values(), addresses()
    fill_at_random(model, CPU)
    assert not torch.equal(values(), first)
    load_weights(model, files)
    assert torch.equal(values(), first)
    assert addresses() == where


def test_a_tied_head_takes_memory_only_where_it_is_prepacked(tied):
    (shared, _), (on_cpu, _) = built(tied, **AS_ON_A_GPU), built(tied, device="cpu")
    assert weight_bytes(shared) == sum(4 * torch.Size(piece.shape).numel() for piece in pieces_of(shared))
    copy = 0 if cpu_floats(torch.float32) == FLOATS else shared.embedding.weight.nbytes
    assert weight_bytes(on_cpu) == weight_bytes(shared) + copy


def test_the_manual_shows_a_whole_format():
    manual = Path(__file__).parents[2] / "docs" / "extending.md"
    assert Path(awq.__file__).read_text(encoding="utf-8") in manual.read_text(encoding="utf-8")
