"""AWQ, GPTQ and W4A16, packed by outside packages, equal their dequantised twins."""

import dataclasses
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.formats import four_bit as four_bit_format
from minisgl.checkpoint.formats.prepacked_int4 import PrepackedInt4
from minisgl.checkpoint.formats.selection import FORMATS
from minisgl.checkpoint.weights.loader import check_weights, fill_at_random, load_weights, report_widened
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.flags.keywords import parse_keywords
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Matrix, weight_bytes, weights_of
from minisgl.models.decoder import Decoder
from minisgl.models.quantisation_configs import quantisation_of
from minisgl.worker.runtime import choose_runtime
from minisgl_kernels.gemm.four_bit.linear import FourBit, dequantise
from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.int4_packing import pack, pack_checkpoint, settings_of
from tests.quantising import held_pieces
from tests.ranks import on_ranks
from tests.reference import errors_against_float32, random_prompts, run_and_record

CPU, W4A16 = torch.device("cpu"), "compressed-tensors"
PROMPTS = random_prompts([40, 3])
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 512, "max_running_requests": 4}
# Two ranks cut groups of 128 in every projection that is sharded along K.
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "qwen2": WIDE,
    "qwen3_moe": WIDE | EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_moe": WIDE | EXPERTS | {"shared_expert_intermediate_size": 128},
}
UP = "model.layers.0.mlp.up_proj"
ONLY_EXPERTS = {"modules_in_block_to_quantize": [["mlp.experts.0.up_proj"], ["mlp.experts.0.down_proj"]]}
slow = pytest.mark.slow


def packed(root, family, *scheme, **special):
    twin = write_checkpoint(root / family, family, **FAMILIES[family])
    return twin, pack_checkpoint(twin, *scheme, special)


def record(config, group=None):
    return run_and_record(config, PROMPTS, [4, 4], group)


def errors(twin, folder, reference_dtype=None, **flags):
    config = Config(str(folder), **SMALL | flags)
    recorded = on_ranks(config, record)[0] if config.tensor_parallel_size > 1 else record(config)
    return errors_against_float32(twin, PROMPTS, *recorded, reference_dtype)


def built(folder, group=None, **flags):
    config = Config(str(folder), **SMALL | flags)
    checkpoint = open_checkpoint(config)
    files = None if config.dummy_weight else WeightFiles(checkpoint)
    runtime = choose_runtime(config, checkpoint.spec, group or Group(), files)
    model = Decoder(checkpoint.spec, runtime)
    if files:
        check_weights(model, files)
        load_weights(model, files)
    report_widened(model, runtime)
    return model


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("int4"), "qwen3_moe", W4A16, 128, False)


def test_logits_equal_those_of_the_twin(moe):
    assert errors(*moe)[0] < 1e-5


def test_a_wrapped_hybrid_equals_its_twin(tmp_path):
    assert errors(*packed(tmp_path, "qwen3_5_moe", W4A16, 32, True))[0] < 1e-4


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "case",
    [
        ("qwen2", "awq", 128, False),
        ("qwen3_moe", "awq", 64, False),
        ("qwen3_5_moe", "awq", 32, True),
        ("qwen2", "gptq", -1, False),
        ("qwen3_moe", "gptq", 128, True),
        ("qwen2", "gptq_v2", 32, True),
        ("qwen3_moe", "gptq_v2", 128, False),
        ("qwen2", W4A16, -1, True),
        ("qwen3_moe", W4A16, 64, False),
    ],
    ids=str,
)
def test_each_format_equals_its_twin(tmp_path, case, ranks):
    assert errors(*packed(tmp_path, *case), tensor_parallel_size=ranks)[0] < 1e-4


@slow
def test_gptq_modules_have_their_own_dynamic_settings(tmp_path):
    twin, folder = packed(tmp_path, "qwen2", "gptq", 128, True, down_proj=32, o_proj=None)
    dynamic = {r"+:.*\.down_proj": {"group_size": 32}, "-:.*o_proj": {}}
    edit_json(
        folder / "config.json", quantization_config=settings_of("gptq", 128, True) | {"dynamic": dynamic}
    )
    assert errors(twin, folder)[0] < 1e-5


# One matrix in each format as auto-round packed it, and the floats that it read back. It needs no package.
SAMPLES = Path(__file__).with_name("auto_round_samples.safetensors")
SAMPLED = [("awq", 64, False), ("gptq", 64, False), ("gptq", 64, True), ("gptq_v2", -1, False)]


def fresh_samples():
    weight = (torch.arange(32 * 128.0).view(32, 128) ** 2 % 251 / 100 - 1) * (1 + torch.arange(128) // 64)
    weight = weight * (1 + torch.arange(32)[:, None] % 5) + torch.arange(32)[:, None] % 3 / 2
    samples = {}
    for case in SAMPLED:
        stored, floats = pack(weight, *case)
        samples |= {
            f"{case}.{end}": tensor.contiguous() for end, tensor in (stored | {"floats": floats}).items()
        }
    return samples


@slow
def test_the_samples_are_what_auto_round_writes():
    torch.testing.assert_close(safetensors.torch.load_file(SAMPLES), fresh_samples(), rtol=0, atol=0)


@pytest.mark.parametrize("case", [*SAMPLED, (W4A16, 64, False)], ids=str)
@pytest.mark.parametrize(
    ("shard", "axis", "stays_packed"),
    [(None, 0, True), (range(5, 27), 0, True), (range(32, 128), 1, True), (range(37, 101), 1, False)],
)
def test_any_shard_of_a_matrix_is_read_as_its_packer_reads_it(case, shard, axis, stays_packed, monkeypatch):
    monkeypatch.setattr(four_bit_format, "_SLICE", 1024)
    tensors = safetensors.torch.load_file(SAMPLES)
    if case[0] == W4A16:
        stored, floats = pack(tensors[f"{SAMPLED[0]}.floats"], *case)
        tensors = {f"{case}.{end}": tensor for end, tensor in (stored | {"floats": floats}).items()}

    def read(name, part=()):
        return tensors[name][part]

    scheme = quantisation_of({"quantization_config": settings_of(*case)}).default
    format, piece = FORMATS[scheme.format](scheme), Piece(f"{case}.weight", (32, 128), shard, axis)
    expected, floats = read(f"{case}.floats", piece.held), torch.empty(piece.held_shape)
    for tensor in format.stored_tensors(piece):
        assert read(tensor.name).shape == tensor.shape
        assert not tensor.accepts or tensor.accepts(read(tensor.name))
    format.load_as_floats(piece, read, floats)
    assert torch.equal(floats, expected)
    assert format.can_hold([piece]) == stays_packed
    if stays_packed:
        format.load(piece, read, held := format.allocate([piece], torch.float32, CPU))
        assert torch.equal(dequantise(held, torch.float32), expected)


def test_each_rank_keeps_its_shard_packed_where_it_cuts_a_group(moe, caplog):
    expected, held = (held_pieces(built(folder, Group(1, 2))) for folder in moe)
    for piece, part in held.items():
        assert isinstance(part, FourBit) == ("_proj" in piece.name)
        assert torch.equal(
            dequantise(part, torch.float32) if "_proj" in piece.name else part, expected[piece]
        )
    assert "Widening" not in caplog.text


def test_projections_in_different_formats_are_widened_with_a_warning(tmp_path, caplog):
    assert errors(*packed(tmp_path, "qwen2", W4A16, 32, True, k_proj=None))[0] < 1e-5
    assert "Widening 4 quantised matrices, such as model.layers.0.self_attn.q_proj" in caplog.text


def test_a_cpu_multiplies_in_bfloat16_with_pytorchs_own_gemm(moe):
    ours, theirs = errors(*moe, torch.bfloat16, dtype="bfloat16")
    assert ours < 2 * theirs
    model = built(moe[1], dtype="bfloat16")
    matrices = [weight for weight in weights_of(model) if isinstance(weight.format, PrepackedInt4)]
    assert len(matrices) == 6
    assert all(
        one.format.nbytes(one.tensors) == sum(part.nbytes for part in one.tensors[:2]) for one in matrices
    )


def test_dummy_weights_take_the_same_memory_and_are_centred(moe):
    dummy = built(moe[1], dummy_weight=True)
    fill_at_random(dummy, CPU)
    assert weight_bytes(dummy) == weight_bytes(built(moe[1]))
    for matrix in weights_of(dummy):
        if isinstance(matrix, Matrix) and isinstance(matrix.tensors, FourBit):
            floats = dequantise(matrix.tensors, torch.float32) * matrix.tensors.k**0.5
            assert abs(floats.mean()) < 0.04
            assert 0.8 < floats.std() < 1.2


def by_auto_round(packing="auto_round:auto_gptq", **changes):
    return {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128} | changes


def configured(format, weights=None, activations=None, **changes):
    settings = settings_of(format, 128, True) | changes
    if format == W4A16:
        settings["config_groups"]["group_0"]["weights"] |= weights or {}
        settings["config_groups"]["group_0"]["input_activations"] = activations
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (configured("awq", bits=8), "bits 8"),
        (configured("awq", version="GEMV"), "version 'gemv'"),
        (configured("awq", version="marlin"), "version 'marlin'"),
        (configured("awq", backend="llm-awq"), "backend 'llm-awq'"),
        (configured("awq", group_size=16), "group_size 16"),
        (configured("awq", group_size="many"), "group_size"),
        (configured("gptq", bits=3), "bits 3"),
        (configured("gptq", desc_act=True), "act order"),
        (configured("gptq", checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (configured("gptq", is_marlin_format=True), "is_marlin_format"),
        (configured("gptq", dynamic={".*down_proj": {"bits": 8}}), "bits 8"),
        (configured("gptq", dynamic={"-:(": {}}), "bad value"),
        (by_auto_round(extra_config={"lm_head": {"bits": 8}}), "bits 8"),
        (by_auto_round(act_bits=8), "act_bits 8"),
        (by_auto_round(data_type="nv_fp"), "data_type 'nv_fp'"),
        (by_auto_round("auto_round:fp8", group_size=[128, 128]), "packing_format 'auto_round:fp8'"),
        (by_auto_round(rotation_config={"block_size": 32}), "rotation_config"),
        ("awq", "must be an object"),
        (configured(W4A16, {"num_bits": 8}), "int8"),
        (configured(W4A16, {"actorder": "group"}), "act order"),
        (configured(W4A16, activations={"num_bits": 8, "type": "int"}), "int8 input_activations"),
        (configured(W4A16) | {"format": "marlin-24"}, "marlin-24"),
        (configured(W4A16, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (configured(W4A16, transform_config={"config_groups": {"R1": {}}}), "transforms"),
    ],
)
def test_settings_that_we_cannot_run_are_refused_by_name(settings, message):
    with pytest.raises(StartupError, match=message):
        quantisation_of({"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "module", "block"),
    [
        (configured(W4A16, {"actorder": "weight"}), "model.layers.0.mlp.up_proj", (1, 128)),
        (configured(W4A16), "lm_head", None),
        (configured(W4A16, ignore=["re:model.language_model.*up_proj"]), "model.layers.0.mlp.up_proj", None),
        (configured("awq", modules_to_not_convert=["mlp.gate"]), "model.layers.0.mlp.gate_proj", (1, 128)),
        (configured("awq", modules_to_not_convert=["layers.1."]), "model.layers.1.mlp.up_proj", None),
        (configured("gptq", desc_act=True, group_size=-1), "model.layers.0.mlp.up_proj", (1, 0)),
        (configured("gptq", lm_head=True), "lm_head", (1, 128)),
        (configured("gptq", dynamic={"+:.*up_": {"group_size": 32}}), "model.layers.0.mlp.up_proj", (1, 32)),
        (configured("gptq", dynamic={"-:.*up_": {}}), "model.layers.0.mlp.up_proj", None),
        (configured("awq", dynamic={".*up_": {"group_size": 32}}), UP, (1, 32)),
        (configured("gptq", **ONLY_EXPERTS), "model.layers.3.mlp.experts.17.up_proj", (1, 128)),
        (configured("gptq", **ONLY_EXPERTS), UP, None),
        (configured("gptq", **ONLY_EXPERTS, lm_head=True), "lm_head", (1, 128)),
        (by_auto_round(), "lm_head", None),
        (by_auto_round(extra_config={"lm_head": {"bits": 4, "group_size": 32}}), "lm_head", (1, 32)),
        (by_auto_round(extra_config={UP: {"bits": 16, "data_type": "fp"}}), UP, None),
        (by_auto_round(extra_config={"model.layers.0.mlp.up": {"bits": 16}}), UP, (1, 128)),
        (by_auto_round(extra_config={"mlp.*": {"group_size": 64}}), UP, (1, 64)),
        (by_auto_round(extra_config={"mlp.*": {"group_size": 64}, UP: {"group_size": 32}}), UP, (1, 32)),
    ],
)
def test_a_config_says_which_scheme_a_module_has(settings, module, block):
    scheme = quantisation_of({"quantization_config": settings}).scheme_of(module)
    assert (scheme and scheme.block) == block


def as_gptq(tensors, **changes):
    """One matrix in GPTQ's shapes, among floats."""
    sizes = {"qweight": (16, 384), "qzeros": (2, 48)}
    stored = {end: torch.full(size, 0x77777777, dtype=torch.int32) for end, size in sizes.items()}
    stored |= {"scales": torch.ones(2, 384), "g_idx": torch.arange(128) // 64} | changes
    del tensors[f"{UP}.weight"]
    return tensors | {f"{UP}.{end}": tensor for end, tensor in stored.items() if tensor is not None}


@pytest.fixture
def copy(tmp_path):
    def copy(folder):
        for file in folder.iterdir():
            (tmp_path / file.name).write_bytes(file.read_bytes())
        return tmp_path

    return copy


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"g_idx": torch.arange(128) % 2}, "g_idx must hold groups without act order"),
        ({"checkpoint_format": "gptq_v2"}, {}, "qzeros must hold symmetric zero points"),
        ({}, {"bias": torch.ones(384)}, "bias, but the config's network has no use"),
        ({}, {"scales": None}, f"lacks the tensor {UP}.scales"),
        ({"group_size": 32}, {}, r"qzeros .* shape \[4, 48\]"),
        ({"quant_method": "awq"}, {}, "qweight .* AWQ's codes"),
        ({}, {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale, but the config's network has no use"),
    ],
)
def test_gptq_tensors_that_contradict_the_config_are_refused(moe, copy, settings, changes, message):
    edit_tensors(folder := copy(moe[0]), lambda tensors: as_gptq(tensors, **changes))
    edit_json(folder / "config.json", quantization_config=settings_of("gptq", 64, True) | settings)
    with pytest.raises(StartupError, match=message):
        built(folder)


def test_older_gptq_files_may_have_biases_of_zeros_and_no_g_idx(moe, copy):
    edit_tensors(folder := copy(moe[0]), lambda tensors: as_gptq(tensors, bias=torch.zeros(384), g_idx=None))
    edit_json(folder / "config.json", quantization_config=settings_of("gptq", 64, True))
    (up,) = (part for piece, part in held_pieces(built(folder)).items() if piece.module == UP)
    assert (up == -1).all()  # codes of 7, less zero points of 8


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        (settings_of("gptq", 64, False), 7),  # a zero point of 0, less 1, wraps round
        (settings_of("gptq_v2", 64, False), -8),
        (by_auto_round(group_size=64, sym=False), 7),
        (by_auto_round("auto_round", group_size=64, sym=False), -8),
    ],
)
def test_a_stored_zero_point_of_15_is_0_in_gptqs_first_version(moe, copy, settings, weight):
    fifteens = torch.full((2, 48), -1, dtype=torch.int32)
    edit_tensors(folder := copy(moe[0]), lambda tensors: as_gptq(tensors, qzeros=fifteens))
    edit_json(folder / "config.json", quantization_config=settings)
    (up,) = (part for piece, part in held_pieces(built(folder)).items() if piece.module == UP)
    assert (up == weight).all()


@pytest.mark.parametrize(
    ("symmetric", "change", "message"),
    [
        (False, {"weight_scale": None}, f"lacks the tensor {UP}.weight_scale"),
        (False, {"weight_zero_point": None}, f"lacks the tensor {UP}.weight_zero_point"),
        (False, {"weight_g_idx": torch.zeros(128)}, "weight_g_idx, but"),
        (True, {}, "weight_zero_point, but"),
    ],
)
def test_w4a16_tensors_that_contradict_the_config_are_refused(moe, copy, symmetric, change, message):
    def changed(tensors):
        tensors |= {f"{UP}.{end}": tensor for end, tensor in change.items()}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    edit_tensors(folder := copy(moe[1]), changed)
    edit_json(folder / "config.json", quantization_config=settings_of(W4A16, 128, symmetric))
    with pytest.raises(StartupError, match=message):
        built(folder)


@pytest.mark.parametrize(
    ("file", "settings", "flag", "format"),
    [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq_marlin", "awq"),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}, "gptq_marlin", "gptq"),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "format": "gptq_v2"}, "moe_wna16", "gptq_v2"),
        ("quantize_config.json", by_auto_round("auto_round:auto_awq", group_size=64), "inc", "awq"),
    ],
)
def test_older_folders_and_other_servers_names_are_understood(moe, copy, file, settings, flag, format):
    ((folder := copy(moe[0])) / file).write_text(json.dumps(settings))
    config = parse_keywords({"model_path": folder, "quantization": flag})
    scheme = open_checkpoint(config).spec.quantisation.default
    assert (scheme.format, scheme.block) == (format, (1, 64))
    for other in ("compressed-tensors", "modelopt_fp4", "fp8"):
        with pytest.raises(StartupError, match=f"--quantization {other} does not match"):
            open_checkpoint(dataclasses.replace(config, quantization=other))


@slow
@pytest.mark.parametrize(
    ("format", "sym"), [("auto_awq", False), ("auto_round", False), ("auto_round", True)]
)
def test_smollm2_as_auto_round_saves_it_answers_sensibly(tmp_path, format, sym):
    auto_round = pytest.importorskip("auto_round")
    quantiser = auto_round.AutoRound(
        "HuggingFaceTB/SmolLM2-135M-Instruct", group_size=32, sym=sym, iters=0, disable_opt_rtn=True
    )
    quantiser.quantize_and_save(str(tmp_path), format=format)
    with LLM(next(tmp_path.rglob("config.json")).parent, num_pages=512) as llm:
        (answer,) = llm.generate(["The capital of France is"], SamplingParams(0.0, max_tokens=8))
    assert "Paris" in answer["text"]
