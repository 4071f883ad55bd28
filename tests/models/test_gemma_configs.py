"""Gemma's configs are read as the networks that they describe, or refused by the key's name."""

import logging

import pytest
import torch

from benchmarks.roofline import H100, least_seconds
from benchmarks.shapes import SHAPES, hf_config
from benchmarks.workloads import Lengths, Workload
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import LinearScaling, RopeSpec
from minisgl.distributed.group import Group
from minisgl.layers.vocabulary import Embedding
from minisgl.layers.weights import Runtime, weight_bytes
from minisgl.models.decoder import Decoder
from minisgl.models.families import model_spec
from minisgl.worker.runtime import choose_runtime
from tests.checkpoints import TINY
from tests.models.gemma_files import F, S, published_config

META = Runtime(torch.device("meta"), torch.bfloat16)


def test_gemma_3_has_the_defaults_that_its_text_config_omits():
    text = {
        "num_hidden_layers": 12,
        "sliding_window": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    spec = model_spec({"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text})
    assert (spec.vocab_size, spec.max_positions, spec.tied_embeddings) == (262208, 131072, True)
    assert (spec.head_counts, spec.logit_cap) == ([(8, 4)], None)
    sliding, full = (64, RopeSpec(256, 1e4), 1 / 16), (None, RopeSpec(256, 1e6, LinearScaling(8)), 1 / 16)
    found = [(layer.mixer.window, layer.mixer.rope, layer.mixer.scale) for layer in spec.layers]
    assert found == ([sliding] * 5 + [full]) * 2


def test_both_spellings_of_the_full_layers_heads_agree():
    saved = {"per_layer_config": {"02": {"head_dim": 32, "num_key_value_heads": 1}}, "global_head_dim": None}
    assert model_spec(published_config("dense", **saved)) == model_spec(published_config("dense"))


def test_the_last_layers_read_the_last_cache_of_their_kind():
    layers = model_spec(published_config("e2b")).layers
    assert [layer.mixer.kv_from for layer in layers] == [None, None, None, 2, 1]
    assert [layer.mlp.size for layer in layers] == [96, 96, 96, 192, 192]


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gemma3", "hidden_activation", "silu"),
        ("gemma3", "hidden_act", "silu"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "rope_parameters", {"rope_type": "default", "rope_theta": 5.0}),
        ("gemma3", "per_layer_config", {"1": {"head_dim": 8}}),
        ("dense", "use_bidirectional_attention", "all"),
        ("dense", "final_logit_softcapping", 0),
        ("dense", "layer_types", [S, "chunked_attention", F]),
        ("dense", "per_layer_config", {"2": {"intermediate_size": 8}}),
        ("dense", "per_layer_config", {"1": {"head_dim": 8}}),
        ("dense", "per_layer_config", {"7": {"head_dim": 8}}),
        ("moe", "top_k_experts", 7),
        ("e2b", "num_kv_shared_layers", 4),
        ("e2b", "num_kv_shared_layers", -1),
        ("e2b", "vocab_size_per_layer_input", 100),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_run_as_another_network_is_refused(kind, key, value):
    with pytest.raises(StartupError, match=f"^config.json: {key} "):
        model_spec(published_config(kind, **{key: value}))


@pytest.mark.parametrize(
    ("key", "value"), [("hidden_act", "gelu_pytorch_tanh"), ("per_layer_config", {"1": {"head_dim": 8}})]
)
def test_other_families_refuse_gemmas_settings(key, value):
    with pytest.raises(StartupError, match=f"^config.json: {key} "):
        model_spec(TINY | {"architectures": ["LlamaForCausalLM"], key: value})


def test_gemma_3_never_computes_in_float16(caplog):
    """Quantisers often label their checkpoints float16."""
    spec = model_spec(published_config("gemma3") | {"torch_dtype": "float16"})
    with pytest.raises(StartupError, match=r"^--dtype float16 overflows"):
        choose_runtime(Config("model", "float16"), spec, Group())
    with caplog.at_level(logging.WARNING, "minisgl"):
        runtime = choose_runtime(Config("model", dry_run=True, gpu_memory_gib=80), spec, Group())
    assert runtime.dtype == torch.bfloat16 and "Computing in bfloat16" in caplog.text


def test_the_embeddings_factor_is_rounded_to_the_dtype():
    assert Embedding("table", model_spec(hf_config(SHAPES["gemma-4-31b"])), META).factor == 73.5


def test_a_step_of_the_roofline_reads_the_weights_and_only_the_windows_kv():
    shape, length = SHAPES["gemma-4-31b"], 50_000
    weights = weight_bytes(Decoder(model_spec(hf_config(shape)), META))
    assert round(weights / 2e9, 1) == 30.7
    first, second = (least_seconds(shape, Workload((Lengths(length, output),))) for output in (1, 2))
    kv = 2 * 2 * (50 * 16 * 256 * 1024 + 10 * 4 * 512 * length)
    assert (second - first) * H100.bytes_per_second == pytest.approx(weights + kv, rel=1e-4)
