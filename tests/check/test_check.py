"""`minisgl check` passes a right model, fails a wrong one, and says when it has no reference."""

import gc
import json
import math
import os
import re
import shutil
import sys
import weakref
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers
from msgspec.structs import replace

from minisgl import cli
from minisgl.check import command, reference, served
from minisgl.check.verdict import Errors, Limits
from minisgl.check.workload import ON_GPU, sample_text
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.layers.rope import Rope
from minisgl.models.decoder import Decoder
from minisgl.scheduler.shared_prefixes import MIN_SAVED_TOKENS
from minisgl.worker.worker import Worker
from tests.checkpoints import GLM, MINIMAX, edit_json, edit_tensors, stacked_experts, write_checkpoint
from tests.deepseek_checkpoints import wrap_as_kimi, write_published
from tests.float_packers import compressed, modelopt, modelopt_mixed
from tests.quantising import quantise_checkpoint

SHORT = "--max-seq-len-override 48"
UNCHECKED = "not our reading of the format"
WHOLE_BLOCKS = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256}


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command line in this process, and returns its status and its report."""
    monkeypatch.setattr(cli, "start_logging", lambda *_: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(model, flags=""):
        monkeypatch.setattr(sys, "argv", ["minisgl", "check", str(model), *flags.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        report = capsys.readouterr().out
        print(report)
        return ending.value.code, report

    return run


@pytest.fixture
def own_copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def mean_errors(report, label="minisgl"):
    """Of the text, and of the replies."""
    return [float(error) for error in re.findall(rf"^  {label} +(\S+)", report, re.MULTILINE)]


def plant_theta(monkeypatch, factor):
    build = Rope.__init__
    monkeypatch.setattr(
        Rope,
        "__init__",
        lambda self, spec, *rest: build(self, replace(spec, theta=spec.theta * factor), *rest),
    )


def spoil_logits(monkeypatch, spoil):
    """Changes the logits that replies are drawn from, and leaves the scored text alone."""
    sample = Worker._sample

    def spoiled(self, *arguments):
        spoil(self.logits)
        sample(self, *arguments)

    monkeypatch.setattr(Worker, "_sample", spoiled)


def test_a_right_model_passes_in_chunks_and_through_the_prefix_cache(check, tiny_llama, monkeypatch):
    plans, submit = [], Worker.submit
    monkeypatch.setattr(Worker, "submit", lambda self, plan: (plans.append(plan), submit(self, plan)))
    status, report = check(tiny_llama, "--device cpu")
    assert status == 0 and report.splitlines()[-1].startswith("PASS")
    assert max(mean_errors(report)) < 1e-4
    assert "512 tokens in 3 chunks" in report and sum(bool(plan.scored) for plan in plans) == 3
    assert "4 behind a prefix of 64 tokens; 256 tokens came from the prefix cache" in report
    # Only steps that score no prompt can replay a graph.
    assert {plan.num_sampled for plan in plans if not plan.scored} == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--dtype bfloat16", "transformers, bfloat16"),
        ("--kv-cache-dtype fp8", "fp8 KV"),
        ("--quantization fp8", "fp8 weights"),
        ("--speculative-algorithm ngram --cache naive", "no tokens came from the prefix cache"),
        ("--num-pages 16 --max-prefill-length 3 --max-running-requests 2", "16 tokens in 6 chunks"),
    ],
)
def test_flags_are_served(check, tiny_llama, flags, shown):
    status, report = check(tiny_llama, f"{SHORT} {flags}")
    assert status == 0 and shown in report


def test_a_model_with_experts_and_latent_attention_passes(check, tmp_path):
    assert check(write_checkpoint(tmp_path, "glm_moe_dsa", **GLM), f"{SHORT} --dtype float32")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "kimi_k2", "kimi_k25"])
def test_models_of_deepseeks_design_pass(check, tmp_path, family):
    folder = write_published(tmp_path / "plain", "deepseek_v3" if "kimi" in family else family)
    edit_json(folder / "config.json", model_type=family)
    if family == "kimi_k25":
        folder = wrap_as_kimi(folder)
    assert check(folder, f"{SHORT} --dtype float32")[0] == 0


def test_a_wrapped_hybrid_passes_through_the_prefix_cache(check, tmp_path):
    config = write_checkpoint(tmp_path, "qwen3_5", tie_word_embeddings=True) / "config.json"
    text = json.loads(config.read_text())["text_config"]
    del text["tie_word_embeddings"]  # published configs have it only outside
    edit_json(config, text_config=text)
    status, report = check(tmp_path, "--max-seq-len-override 128 --dtype float32 --page-size 16")
    # The first reply resumes a page before the prefix ends, and leaves a snapshot there for the other three.
    assert status == 0 and f"{48 + 3 * 64} tokens came from the prefix cache" in report


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["stacked", "fp8"])
def test_a_wrapped_hybrid_with_experts_passes_with_yarn(check, tmp_path, stored):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "linear_key_head_dim": 32}
    folder = write_checkpoint(tmp_path / "model", "qwen3_5_moe", **WHOLE_BLOCKS, **sizes)
    if stored == "fp8":
        pytest.importorskip("accelerate")
        folder = quantise_checkpoint(folder)
    else:
        edit_tensors(folder, stacked_experts)
    yarn = '{"text_config":{"rope_parameters":{"rope_type":"yarn","factor":4.0}}}'
    assert check(folder, f"{SHORT} --dtype float32 --device cpu --hf-overrides {yarn}")[0] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_rope_theta_fails(check, tiny_llama, monkeypatch, dtype):
    plant_theta(monkeypatch, 2)
    status, report = check(tiny_llama, f"--dtype {dtype} --max-seq-len-override 128")
    assert status == 1 and re.search("^FAIL.*mean error of the text", report, re.MULTILINE)


def test_a_fault_in_decoding_alone_fails(check, tiny_llama, monkeypatch):
    spoil_logits(monkeypatch, lambda logits: logits.mul_(1.1))
    status, report = check(tiny_llama, f"{SHORT} --dtype float32")
    verdict = report.splitlines()[-1]
    assert status == 1 and "mean error of the replies" in verdict and "text" not in verdict


def test_nan_logits_are_an_error(check, tiny_llama, monkeypatch):
    spoil_logits(monkeypatch, lambda logits: logits[2].fill_(math.nan))
    message, report = check(tiny_llama, SHORT)
    assert "logits are NaN" in message and report == ""


def test_ties_do_not_fail_a_right_model(check, own_copy, monkeypatch):
    """Every token has a twin with the same logit, and we always choose the later one."""
    weights = safetensors.torch.load((own_copy / "model.safetensors").read_bytes())
    weights["lm_head.weight"][150:300] = weights["lm_head.weight"][:150]
    safetensors.torch.save_file(weights, own_copy / "model.safetensors", {"format": "pt"})
    spoil_logits(monkeypatch, lambda logits: logits[:, 150:300].add_(1e-4))
    assert check(own_copy, f"{SHORT} --dtype float32")[0] == 0


def test_each_limit_counts_and_nan_is_beyond_all():
    limits, right, nan = Limits(0.1, 3), torch.zeros(10), torch.full([10], math.nan)
    assert limits.exceeded_by(Errors(0.1, 3, 0, right + 0.05)) == []
    assert limits.exceeded_by(Errors(0.11, 3, 1, right)) == ["mean error"]
    assert limits.exceeded_by(Errors(0.1, 3.1, 1, right)) == ["worst error"]
    assert limits.exceeded_by(Errors(0.1, 3, 0, right + 0.2)) == ["best token"]
    assert len(limits.exceeded_by(Errors(math.nan, math.nan, 0, nan))) == 3


def test_without_room_for_float32_the_reference_has_the_served_dtype(check, tiny_llama, monkeypatch):
    size = (tiny_llama / "model.safetensors").stat().st_size  # in float32
    memory = reference.psutil.virtual_memory()._replace(available=size)
    monkeypatch.setattr(reference.psutil, "virtual_memory", lambda: memory)
    status, report = check(tiny_llama, f"{SHORT} --dtype bfloat16 --device cpu")
    assert status == 0 and "Reference: transformers in bfloat16, since float32 does not fit" in report
    assert mean_errors(report, "transformers, bfloat16") == []


def test_each_model_is_freed_before_the_next_loads(check, tiny_llama, monkeypatch):
    models, alive = [], []
    build, load = Decoder.__init__, transformers.AutoModelForCausalLM.from_pretrained

    def recording_load(*arguments, **options):
        alive.append(sum(model() is not None for model in models))
        loaded = load(*arguments, **options)
        models.append(weakref.ref(loaded[0].lm_head.weight))
        return loaded

    monkeypatch.setattr(Decoder, "__init__", lambda *a: (models.append(weakref.ref(a[0])), build(*a))[1])
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", recording_load)
    gc.disable()
    try:
        assert check(tiny_llama, f"{SHORT} --dtype bfloat16")[0] == 0
    finally:
        gc.enable()
    assert alive == [0, 0] and len(models) > 2


def test_the_reference_keeps_a_familys_cap_on_logits_and_never_holds_them_all(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma2", final_logit_softcapping=1.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.arange(500) * 7 % 256
    expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    rows, passes = [], []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    parts = reference._score_sequence(model, tokens.tolist(), tokens[1:, None])
    torch.testing.assert_close(torch.cat([part.logprobs for part in parts]), expected.detach())
    assert max(rows) == 256 and len(passes) == 1


def test_an_fp8_checkpoint_is_compared_with_its_own_weights(check, tmp_path):
    pytest.importorskip("accelerate")
    folder = quantise_checkpoint(write_checkpoint(tmp_path / "twin", "minimax_m2", **MINIMAX | WHOLE_BLOCKS))
    status, report = check(folder, f"{SHORT} --dtype float32 --device cpu")
    assert status == 0 and max(mean_errors(report)) < 1e-4 and UNCHECKED not in report


def test_fp8_blocks_that_transformers_would_misread_are_dequantised_for_it(check, tmp_path):
    sizes = WHOLE_BLOCKS | {"intermediate_size": 160}
    status, report = check(quantise_checkpoint(write_checkpoint(tmp_path / "twin", "qwen3", **sizes)), SHORT)
    assert status == 0 and "ends in a partial FP8 block" in report and UNCHECKED in report


def test_a_format_that_transformers_lacks_is_dequantised_for_it(check, tmp_path, monkeypatch):
    sizes = GLM | {"hidden_size": 128, "moe_intermediate_size": 128}
    folder = quantise_checkpoint(write_checkpoint(tmp_path / "twin", "glm_moe_dsa", **sizes), "w4afp8")
    status, report = check(folder, f"{SHORT} --dtype float32 --device cpu")
    assert status == 0 and "w4afp8" in report and UNCHECKED in report and max(mean_errors(report)) < 1e-4
    assert mean_errors(report, "limit") == [0.001, 0.001]
    spoil_logits(monkeypatch, lambda logits: logits.mul_(1.1))
    assert check(folder, f"{SHORT} --dtype float32 --device cpu")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pack", "dtype", "read_by_us"),
    [
        ("qwen3_5_moe", modelopt_mixed, "float32", True),
        ("qwen3_5_moe", partial(compressed, preset="MXFP4"), "float32", True),
        ("qwen2", partial(modelopt, algorithm="FP8"), "bfloat16", True),
        ("qwen2", partial(compressed, preset="NVFP4"), "float32", True),
        ("qwen2", partial(compressed, preset="NVFP4"), "bfloat16", False),
        ("qwen2", partial(compressed, preset="FP8_DYNAMIC"), "bfloat16", False),
    ],
)
def test_float_formats_pass_and_the_report_says_who_read_them(
    check, tmp_path, family, pack, dtype, read_by_us
):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64} if "moe" in family else {}
    folder = pack(write_checkpoint(tmp_path / "twin", family, **sizes))
    status, report = check(folder, f"{SHORT} --dtype {dtype} --device cpu")
    assert status == 0 and max(mean_errors(report)) < {"float32": 1e-4, "bfloat16": 0.07}[dtype]
    assert (UNCHECKED in report) == read_by_us


@pytest.mark.parametrize(("preset", "rounds"), [("NVFP4", False), ("FP8_DYNAMIC", True)])
def test_only_fp8_layers_on_a_gpu_widen_the_limits(own_copy, preset, rounds):
    checkpoint = open_checkpoint(Config(str(compressed(own_copy, preset))))
    assert command._rounds_to_fp8(checkpoint, "cuda", []) == rounds
    assert not command._rounds_to_fp8(checkpoint, "cpu", [])


def test_tensors_that_transformers_would_make_up_are_no_pass(check, own_copy, monkeypatch):
    def lose_a_tensor_after(*arguments):
        ours = served.run_served(*arguments)
        weights = safetensors.torch.load((own_copy / "model.safetensors").read_bytes())
        del weights["model.norm.weight"]
        safetensors.torch.save_file(weights, own_copy / "model.safetensors", {"format": "pt"})
        return ours

    monkeypatch.setattr(command, "run_served", lose_a_tensor_after)
    status, report = check(own_copy, SHORT)
    assert status == 2 and "1 tensor(s) at random, such as model.norm.weight" in report
    assert re.search("^NO REFERENCE", report, re.MULTILINE) and "PASS" not in report
    assert 100 < float(re.search(r"Our perplexity on the text: (\S+)", report)[1]) < 2000
    assert re.search("^Sample: .+ goes on .{3}", report, re.MULTILINE)


def test_the_checkpoints_code_never_runs(check, own_copy, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (own_copy / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (own_copy / name).write_text(code)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(own_copy / "config.json", auto_map=classes, attn_implementation="no/such-kernel")
    assert check(own_copy, f"{SHORT} --trust-remote-code")[0] == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dummy-weight", "--dummy-weight doesn't go with check"),
        ("--load-format dummy", "--dummy-weight doesn't go with check"),
        ("--dry-run", "--dry-run doesn't go with check"),
        ("--shell", "--shell doesn't go with check"),
        ("--max-seq-len-override 15", "check needs a context of 16 tokens or more; this one has 15"),
    ],
)
def test_flags_that_leave_nothing_to_check_are_refused(check, tiny_llama, flags, reason):
    message, report = check(tiny_llama, flags)
    assert reason in message and report == ""


def test_the_gpu_workload_is_long_enough_and_its_prompts_differ():
    assert len(sample_text()) > 7 * ON_GPU.text_tokens  # characters; tokenizers take 4 or 5 at a time
    assert ON_GPU.prefix_tokens * (ON_GPU.num_replies - 1) >= MIN_SAVED_TOKENS
    prompts = ON_GPU.prompts(list(range(ON_GPU.text_tokens)))
    assert len({prompt[ON_GPU.prefix_tokens] for prompt in prompts}) == ON_GPU.num_replies


@pytest.mark.skipif("MINISGL_CHECK_MODEL" not in os.environ, reason="real weights run on request")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("flags", "theta_factor", "expected"),
    [
        ("--dtype bfloat16", 1, 0),
        ("--dtype bfloat16 --kv-cache-dtype fp8", 1, 0),
        ("--dtype bfloat16 --quantization fp8", 1, 0),
        ("--dtype bfloat16", 2, 1),
    ],
    ids=["bf16", "fp8_cache", "fp8_weights", "wrong_rope"],
)
def test_real_weights(check, monkeypatch, flags, theta_factor, expected):
    plant_theta(monkeypatch, theta_factor)
    assert check(os.environ["MINISGL_CHECK_MODEL"], flags)[0] == expected


def test_the_reference_gets_the_same_overrides(check, tiny_llama):
    yarn = '{"rope_scaling":{"rope_type":"yarn","factor":4,"original_max_position_embeddings":16}}'
    reports = [
        check(tiny_llama, f"{SHORT} --dtype float32 {flag}") for flag in ("", f"--hf-overrides {yarn}")
    ]
    assert [status for status, _ in reports] == [0, 0]
    assert len({re.findall(r"^  reference +(\S+)", report, re.MULTILINE)[-1] for _, report in reports}) == 2
