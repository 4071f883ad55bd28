"""Adapters equal PEFT, in batches that mix them with each other and with the base model."""

import shutil

import pytest
import safetensors.torch
import torch

from benchmarks.features.verification import always_draft
from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import read_spec
from minisgl.cli import parse_flags
from minisgl.core import RequestError
from minisgl.worker.memory.dry_run import plan_without_loading
from tests.checkpoint.test_int4 import packed
from tests.checkpoints import HYBRID, edit_json, write_checkpoint
from tests.reference import random_prompts
from tests.training.adapters import PARAMS, assert_like, load, write_adapter
from tests.worker.test_tuned_path import replayed  # noqa: F401

SETTINGS = {
    "all": {"r": 16, "lora_alpha": 32},
    "some": {"r": 3, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    "patterns": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 20, "o_proj": 3}},
}
PROMPTS = random_prompts([30, 21, 40, 18, 25, 33], shared=16)
NAMES = ["all", None, "some", "patterns", "all", "some"]
SIZES = {"dtype": "float32", "num_pages": 512, "max_running_requests": 8, "max_prefill_length": 24}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    """Their folder, the flags, and each one's reference."""
    root = tmp_path_factory.mktemp("adapters")
    models = {name: write_adapter(tiny_llama, root / name, **settings) for name, settings in SETTINGS.items()}
    return (
        root,
        {"lora_modules": [f"{name}={root / name}" for name in models]},
        models | {None: load(tiny_llama)},
    )


def assert_mixed_batch(llm, models):
    for prompt, name, output in zip(PROMPTS, NAMES, llm.generate(PROMPTS, PARAMS, lora=NAMES), strict=True):
        assert_like(models[name], prompt, output)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_loras": 1},
        {"max_loras": 2, "num_pages": 80},
        {"deterministic": True},
        {"speculative_algorithm": "ngram"},
        pytest.param(
            {"tp": 2, "gpu_ids": "0,0" if torch.cuda.is_available() else None}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_mixed_batch_equals_peft(tiny_llama, adapters, flags):
    with LLM(tiny_llama, **SIZES | adapters[1] | flags) as llm:
        if "speculative_algorithm" in flags:
            always_draft(llm)
        assert_mixed_batch(llm, adapters[2])
        assert_mixed_batch(llm, adapters[2])  # from the prefix cache


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the real thing")
def test_tritons_kernels_on_steps_padded_as_for_graphs(tiny_llama, adapters, replayed):  # noqa: F811
    with LLM(tiny_llama, **SIZES | adapters[1] | {"max_loras": 2}) as llm:
        assert_mixed_batch(llm, adapters[2])
    assert replayed


def test_deterministic_mode_gives_the_same_bits_alone(tiny_llama, adapters):
    with LLM(tiny_llama, deterministic=True, **SIZES | adapters[1]) as llm:
        together = llm.generate(PROMPTS, PARAMS, lora=NAMES)
        for prompt, name, output in zip(PROMPTS, NAMES, together, strict=True):
            assert llm.generate(prompt, PARAMS, lora=name)[0]["logprobs"] == output["logprobs"]


@pytest.mark.parametrize(("family", "settings"), [("qwen3_5_text", HYBRID), ("qwen2", {})])
def test_other_families(tmp_path, family, settings):
    folder = write_checkpoint(tmp_path / "model", family, **settings)
    model = write_adapter(folder, tmp_path / "a", target_modules="all-linear")
    with LLM(folder, lora_modules=f"a={tmp_path / 'a'}", **SIZES) as llm:
        assert_like(model, PROMPTS[0], llm.generate(PROMPTS[:2], PARAMS, lora=["a", None])[0])


def test_the_prefix_cache_goes_by_content_and_not_by_name(tiny_llama, adapters):
    root, _, models = adapters
    with LLM(tiny_llama, enable_lora=True, page_size=1, **SIZES) as llm:

        def cached(name, folder):
            llm.load_lora(name, root / folder)
            (output,) = llm.generate(PROMPTS[0], PARAMS, lora=name)
            assert_like(models[folder], PROMPTS[0], output)
            return output["cached_tokens"]

        llm.generate(PROMPTS[0], PARAMS)
        assert [cached("a", "all"), cached("a", "some"), cached("b", "all")] == [0, 0, 29]
        llm.unload_lora("a")
        with pytest.raises(RequestError, match="no adapter 'a'"):
            llm.generate(PROMPTS[0], PARAMS, lora="a")


def test_a_bad_adapter_is_refused_and_changes_nothing(tiny_llama, adapters, tmp_path):
    root, _, models = adapters
    with LLM(tiny_llama, lora_modules=f"a={root / 'all'}", **SIZES) as llm:

        def refused(message, settings=None, change=None):
            folder = shutil.copytree(root / "some", tmp_path / "bad", dirs_exist_ok=True)
            edit_json(folder / "adapter_config.json", **settings or {})
            if change:
                change(folder / "adapter_model.safetensors")
            with pytest.raises(RequestError, match=message):
                llm.load_lora("a", folder)

        def tensors(edit):
            return lambda path: safetensors.torch.save_file(
                edit(safetensors.torch.load(path.read_bytes())), path
            )

        for key, value in {
            "use_dora": True,
            "bias": "all",
            "modules_to_save": ["lm_head"],
            "peft_type": "IA3",
            "init_lora_weights": "pissa",
            "lora_alpha": "many",
        }.items():
            refused(key, {key: value})
        refused("bad value", {"alpha_pattern": {"(": 1}})
        refused("can't read .*adapter_model.safetensors", change=lambda path: path.unlink())
        refused("damaged", change=lambda path: path.write_bytes(path.read_bytes()[:-9]))
        refused("only one of", change=tensors(lambda all: dict([*all.items()][1:])))
        refused("NaN", change=tensors(lambda all: {name: one / 0 for name, one in all.items()}))
        for message, base, settings in (
            ("another model", write_checkpoint(tmp_path / "narrow", hidden_size=32), {}),
            ("layers.2", write_checkpoint(tmp_path / "deep", num_hidden_layers=3), {}),
            ("above --max-lora-rank 16", tiny_llama, {"r": 17}),
            ("lm_head", tiny_llama, {"target_modules": ["lm_head"]}),
        ):
            write_adapter(base, tmp_path / "other", **settings)
            with pytest.raises(RequestError, match=message):
                llm.load_lora("a", tmp_path / "other")
        assert_like(models["all"], PROMPTS[0], llm.generate(PROMPTS[0], PARAMS, lora="a")[0])
    with pytest.raises(StartupError, match=r"^--lora-modules a: .*rank"):
        LLM(tiny_llama, lora_modules=f"a={root / 'all'}", max_lora_rank=8, **SIZES)


def test_on_a_four_bit_base_that_is_loaded_again(tmp_path):
    twin, folder = packed(tmp_path, "qwen2", "compressed-tensors", 128, False)
    model = write_adapter(twin, tmp_path / "a")
    with LLM(folder, lora_modules=f"a={tmp_path / 'a'}", device="cpu", **SIZES) as llm:
        for source in (folder, safetensors.torch.load_file(folder / "model.safetensors")):
            llm.update_weights(source)
            assert_like(model, PROMPTS[0], llm.generate(PROMPTS[0], PARAMS, lora="a")[0])


def test_the_plan_counts_the_adapters(tiny_llama):
    def parts(*words):
        config = parse_flags([str(tiny_llama), "--dry-run", *words])
        return plan_without_loading(config, read_spec(config)).parts

    assert "adapters" not in parts()
    assert parts("--enable-lora", "--max-loras", "2")["adapters"] < parts("--enable-lora")["adapters"]


@pytest.mark.slow
def test_real_weights(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models = [write_adapter(name, tmp_path / str(seed), seed, 0.02) for seed in range(2)] + [load(name)]
    with LLM(
        name, "float32", num_pages=512, lora_modules=[f"{seed}={tmp_path / str(seed)}" for seed in range(2)]
    ) as llm:
        prompt = llm.tokenizer.encode("The capital of France is")
        params = SamplingParams(max_tokens=12, logprobs=5)
        outputs = llm.generate([prompt] * 3, params, lora=["0", "1", None])
    for model, output in zip(models, outputs, strict=True):
        assert_like(model, prompt, output, atol=1e-3)
    assert len({output["logprobs"][0]["logprob"] for output in outputs}) == 3
