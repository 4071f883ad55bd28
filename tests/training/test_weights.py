"""After an update, an engine answers as one that was started on the new weights."""

import runpy
import shutil

import pytest
import safetensors.torch
import torch

from minisgl import LLM, EngineError, SamplingParams
from minisgl.core import RequestError
from minisgl.models.decoder import EMBEDDING, HEAD
from minisgl.worker.updates import weights
from tests.checkpoints import GLM, HYBRID_MOE, edit_tensors, write_checkpoint
from tests.pooling.checkpoints import write_modules
from tests.reference import random_prompts
from tests.servers import ROOT
from tests.speculation.checkpoints import write_with_mtp
from tests.training.adapters import PARAMS, assert_like, load
from tests.vision.checkpoints import picture, user, write_vision_checkpoint

(PROMPT,) = random_prompts([30])
SIZES = {"dtype": "float32", "num_pages": 256, "max_running_requests": 2}
Q = "model.layers.0.self_attn.q_proj.weight"
TWO_RANKS = {"tp": 2, "gpu_ids": "0,0" if torch.cuda.is_available() else None}


def trained(folder, to):
    """A copy in which every weight has moved."""
    generator = torch.Generator().manual_seed(1)

    def moved(one):
        return one * (1 + 0.3 * torch.randn(one.shape, generator=generator)).to(one.dtype)

    edit_tensors(
        shutil.copytree(folder, to), lambda tensors: {name: moved(one) for name, one in tensors.items()}
    )
    return to


def tensors_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def answer(llm):
    return llm.generate(PROMPT, PARAMS)[0]["logprobs"]


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("qwen3_5_moe", HYBRID_MOE, {}),
        ("glm_moe_dsa", GLM, {}),
        ("qwen3", {"hidden_size": 128, "intermediate_size": 256}, {"quantization": "fp8"}),
        pytest.param("qwen2", {}, TWO_RANKS, marks=pytest.mark.slow),
    ],
)
def test_from_a_folder_and_from_tensors(tmp_path, family, settings, flags):
    old = write_checkpoint(tmp_path / "old", family, **settings)
    with LLM(new := trained(old, tmp_path / "new"), **SIZES | flags) as llm:
        expected = answer(llm)
    with LLM(old, **SIZES | flags) as llm:
        before = answer(llm)
        llm.update_weights(new)
        assert answer(llm) == expected != before
        llm.update_weights(tensors_of(old).items(), "first")
        (output,) = llm.generate(PROMPT, PARAMS)
        assert (output["logprobs"], output["cached_tokens"], output["weight_version"]) == (before, 0, "first")
        if "quantization" not in flags:
            for name, tensor in tensors_of(new).items():
                llm.update_weights({name: tensor})
            assert answer(llm) == expected
            assert llm.generate(PROMPT, PARAMS)[0]["weight_version"] == str(2 + len(tensors_of(new)))


def test_a_trainers_stacked_experts_replace_dummy_weights(tmp_path):
    model = load(folder := write_checkpoint(tmp_path, "qwen3_5_moe", **HYBRID_MOE))
    with LLM(folder, load_format="dummy", **SIZES) as llm:
        llm.update_weights(model.state_dict())
        assert_like(model, PROMPT, llm.generate(PROMPT, PARAMS)[0])


def test_an_mtp_layer_is_updated_too(tmp_path):
    old, _ = write_with_mtp(tmp_path, "deepseek_v3")
    name, new = "model.layers.2.enorm.weight", trained(old, tmp_path / "new")
    with LLM(old, speculative_algorithm="mtp", **SIZES) as llm:
        held = llm._engine.executor.speculator.drafter.model.embedding_norm.weight
        for source, folder in (new, new), (tensors_of(old), old):
            llm.update_weights(source)
            assert torch.equal(held.cpu(), tensors_of(folder)[name].float())


def test_a_vision_tower_comes_from_a_folder(tmp_path):
    old, chat = write_vision_checkpoint(tmp_path / "old", "qwen3_vl"), [user(picture(1), "What is it?")]
    params = SamplingParams(max_tokens=1, logprobs=5)
    with LLM(new := trained(old, tmp_path / "new"), **SIZES) as llm:
        expected = llm.chat(chat, params)[0]["logprobs"]
    with LLM(old, **SIZES) as llm:
        assert llm.chat(chat, params)[0]["logprobs"] != expected
        with pytest.raises(RequestError, match="vision tower"):
            llm.update_weights(tensors_of(new))
        llm.update_weights(new)
        assert llm.chat(chat, params)[0]["logprobs"] == expected


def test_a_bad_update_is_refused_and_changes_nothing(tiny_llama, tmp_path):
    good = tensors_of(new := trained(tiny_llama, tmp_path / "new"))
    edit_tensors(
        new, lambda tensors: {name: one for name, one in tensors.items() if name != "model.norm.weight"}
    )
    with LLM(tiny_llama, **SIZES) as llm:
        before = answer(llm)
        for message, source in (
            ("of shape", good | {Q: good[Q][1:]}),
            ("I32", good | {Q: good[Q].int()}),
            ("no weight model.layers.9", good | {Q.replace("0", "9"): good[Q]}),
            ("one or more tensors", {Q: [1.0]}),
            ("meta device", {Q: good[Q].to("meta")}),
            ("lacks the tensor model.norm", new),
            ("differs in hidden_size", write_checkpoint(tmp_path / "narrow", hidden_size=32)),
            ("is a file", new / "config.json"),
        ):
            with pytest.raises(RequestError, match=message):
                llm.update_weights(source)
        (output,) = llm.generate(PROMPT, PARAMS)
    assert (output["logprobs"], output["weight_version"]) == (before, "0")


def test_a_tied_head_must_equal_the_embedding(tmp_path):
    folder = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    old = tensors_of(folder)[EMBEDDING]
    with LLM(folder, **SIZES) as llm:
        for message, tensors in (
            ("differs", {HEAD: 2 * old}),
            ("differs", {HEAD: old, EMBEDDING: 2 * old}),
            ("shape", {HEAD: old[0]}),
        ):
            with pytest.raises(RequestError, match=message):
                llm.update_weights(tensors)
        for tensors in ({HEAD: old}, {HEAD: 2 * old, EMBEDDING: 2 * old}, {HEAD: 2 * old}):
            llm.update_weights(tensors)
        assert llm.generate(PROMPT, PARAMS)[0]["weight_version"] == "3"


def test_a_folder_is_refused_where_a_dense_module_would_stay_old(tmp_path):
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode_lasttoken": True,
        "pooling_mode_mean_tokens": False,
    }
    dense = {"in_features": 64, "out_features": 8, "bias": True, "activation_function": "torch.nn.Identity"}
    folder = write_modules(write_checkpoint(tmp_path, "qwen3"), ("Pooling", pooling), ("Dense", dense))
    with LLM(folder, **SIZES) as llm, pytest.raises(RequestError, match="Dense"):
        llm.update_weights(folder)


def test_nothing_is_served_after_an_update_has_failed_half_way(tiny_llama, tmp_path, monkeypatch):
    new, load_piece = tensors_of(trained(tiny_llama, tmp_path / "new")), weights.load_piece

    def failing(files, piece, *rest):
        assert "layers.1" not in piece.name, "planted"
        load_piece(files, piece, *rest)

    with LLM(tiny_llama, **SIZES) as llm:
        with monkeypatch.context() as patch, pytest.raises(RequestError, match="half-way: planted"):
            patch.setattr(weights, "load_piece", failing)
            llm.update_weights(new)
        llm.update_weights({Q: new[Q]})
        with pytest.raises(EngineError, match=f"send {len(new) - 1} tensors again"):
            answer(llm)
        llm.update_weights(new)
        assert_like(load(tmp_path / "new"), PROMPT, llm.generate(PROMPT, PARAMS)[0])


def test_processed_logprobs_are_those_of_the_sampled_distribution(tiny_llama):
    params = SamplingParams(
        0.5, top_k=4, seed=0, max_tokens=6, logprobs=6, logit_bias={70: 3}, ignore_eos=True
    )
    with LLM(tiny_llama, logprobs_mode="processed_logprobs", **SIZES) as llm:
        output, greedy = llm.generate(
            [PROMPT] * 2, [params, SamplingParams(top_k=2, max_tokens=2, logprobs=6)]
        )
    assert_like(model := load(tiny_llama), PROMPT, greedy)
    logits = model(torch.tensor([PROMPT + output["token_ids"]])).logits[0, len(PROMPT) - 1 : -1].detach()
    logits[:, 70] += 3
    for row, entry in zip(logits, output["logprobs"], strict=True):
        best, top = (row / 0.5).topk(4), [*entry["top_logprobs"].items()]
        assert [token for token, _ in top[:4]] == best.indices.tolist() and top[4][1] <= -9999
        torch.testing.assert_close(torch.tensor(top[:4])[:, 1], best.values.log_softmax(0), atol=2e-4, rtol=0)


def test_the_examples_reward_rises_and_its_logprobs_match():
    rewards, gaps = zip(*runpy.run_path(str(ROOT / "examples/policy_gradient.py"))["train"](), strict=True)
    assert rewards[0] < 0.3 and rewards[-1] > 0.8 and max(gaps) < 1e-3


@pytest.mark.parametrize(
    "flags", [{}, pytest.param(TWO_RANKS, marks=pytest.mark.slow)], ids=["one rank", "two"]
)
def test_sleep_and_an_update_between_the_two_halves_of_a_wake(tiny_llama, tmp_path, flags):
    new = tensors_of(trained(tiny_llama, tmp_path / "new"))
    with LLM(tiny_llama, **SIZES | flags) as llm:
        before = llm.generate(PROMPT, PARAMS)
        llm.sleep()
        llm.sleep(level=2)
        with pytest.raises(RequestError, match="weights are asleep"):
            llm.update_weights(new)
        with pytest.raises(RequestError, match="tags takes"):
            llm.wake_up("weights")
        llm.wake_up()
        assert llm.generate(PROMPT, PARAMS) == before
        llm.sleep()
        llm.wake_up(["weights"])
        llm.update_weights(new)
        with pytest.raises(EngineError, match="call wake_up"):
            answer(llm)
        llm.wake_up(["kv_cache"])
        assert_like(load(tmp_path / "new"), PROMPT, llm.generate(PROMPT, PARAMS)[0])
