"""Each family gives transformers' logprobs, in chunks and from the prefix cache."""

import json
import shutil

import pytest
import torch

from benchmarks.features.verification import always_draft
from minisgl import LLM, SamplingParams
from minisgl.core import RequestError, StartupError
from minisgl.core.messages import Chat, Submission
from minisgl.worker.warm_up import image_plans
from tests.checkpoints import TINY, edit_json, edit_tensors, stacked_experts, write_checkpoint
from tests.speculation.engines import tune
from tests.vision.checkpoints import FAMILIES, IMAGE_TOKEN, Reference, picture, user
from tests.worker.test_tuned_path import replayed  # noqa: F401

PARAMS = SamplingParams(
    max_tokens=6, temperature=1, seed=1, logprobs=5, ignore_eos=True, logit_bias={IMAGE_TOKEN: -100}
)
A, B, C = picture(1), picture(2), picture(3, (30, 70))
QUESTION = "What do these pictures have in common, and how do they differ?"
TINY_POOL = {"dtype": "float32", "num_pages": 1024, "max_running_requests": 4}
TWO_RANKS = {"tp": 2, "gpu_ids": "0,0" if torch.cuda.is_available() else None}


def assert_like_transformers(llm, reference, *prompts):
    outputs = llm.chat([[user(*parts)] for parts in prompts], PARAMS)
    for parts, output in zip(prompts, outputs, strict=True):
        length, expected = reference.logprobs(parts, output["token_ids"])
        assert output["prompt_tokens"] == length
        for row, entry in zip(expected, output["logprobs"], strict=True):
            top = entry["top_logprobs"]
            torch.testing.assert_close(torch.tensor([*top.values()]), row[[*top]], atol=2e-4, rtol=0)
    return outputs


def count_encodings(llm):
    calls = []
    llm._engine.executor.runner.images.tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_transformers(vision_checkpoint, family):
    reference = Reference(folder := vision_checkpoint(family))
    with LLM(folder, max_prefill_length=13, **TINY_POOL) as llm:
        calls = count_encodings(llm)
        first, *_ = assert_like_transformers(llm, reference, ["See", A, C, QUESTION], ["Only text"], [C])
        num_encoded = len(calls)
        (again,) = assert_like_transformers(llm, reference, ["See", A, C, QUESTION + " And why?"])
        assert again["cached_tokens"] >= first["prompt_tokens"] - len(QUESTION) and len(calls) == num_encoded
        # The same tokens, and another picture.
        (other,) = assert_like_transformers(llm, reference, ["See", B, C, QUESTION])
        assert other["cached_tokens"] < 16 and other["logprobs"] != first["logprobs"]


@pytest.mark.parametrize(("family", "num_pages"), [("qwen3_vl", 6), ("gemma3", 5)])
def test_preemption_and_a_hit_that_ends_inside_an_image(vision_checkpoint, family, num_pages):
    reference = Reference(folder := vision_checkpoint(family))
    with LLM(folder, dtype="float32", num_pages=num_pages, page_size=20) as llm:
        assert_like_transformers(llm, reference, [A, "One"])
        (output,) = assert_like_transformers(llm, reference, [A, "Two"])
        assert output["cached_tokens"] == 20
        params = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)
        chats = [[user(picture(seed, (16, 16)))] for seed in range(4)]
        together = [one["token_ids"] for one in llm.chat(chats, params)]
        assert llm._engine.scheduler.totals.preemptions
        assert together == [llm.chat(chat, params)[0]["token_ids"] for chat in chats]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_two_ranks(vision_checkpoint, family):
    with LLM(folder := vision_checkpoint(family), max_prefill_length=13, **TINY_POOL | TWO_RANKS) as llm:
        assert_like_transformers(llm, Reference(folder), [A, QUESTION, C], ["Only text"])


@pytest.mark.parametrize("algorithm", ["ngram", "draft"])
def test_speculation_changes_nothing(vision_checkpoint, tmp_path, algorithm):
    folder, chat = vision_checkpoint("qwen3_vl"), [user(A, "abc abc abc")]
    params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    with LLM(folder, **TINY_POOL) as llm:
        expected = llm.chat(chat, params)[0]["token_ids"]
    small = {"tokenizer": llm.tokenizer, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    draft = write_checkpoint(tmp_path, **small) if algorithm == "draft" else None
    with LLM(folder, speculative_algorithm=algorithm, speculative_draft_model_path=draft, **TINY_POOL) as llm:
        assert llm.chat(chat, params)[0]["token_ids"] == expected
        assert llm._engine.scheduler.totals.proposed_tokens


@pytest.mark.parametrize(("family", "algorithm"), [("qwen3_5", "mtp"), ("qwen3_vl", "eagle3")])
def test_a_drafter_on_the_models_states_changes_nothing(vision_checkpoint, tmp_path, family, algorithm):
    """Dummy weights are the same at each start, and a drafter has them too."""
    folder, chats = vision_checkpoint(family), [[user(A, QUESTION)], [user(A, C)], [user(A, QUESTION)]]
    flags = TINY_POOL | {"dummy_weight": True, "max_prefill_length": 13}
    params = SamplingParams(1.0, seed=0, max_tokens=20, logit_bias={66: 12, 70: 12})
    with LLM(folder, **flags) as llm:
        expected = [llm.chat(chat, params)[0]["token_ids"] for chat in chats]
    if algorithm == "eagle3":
        text = json.loads((folder / "config.json").read_text())["text_config"]
        config = {key: text[key] for key in (*TINY, "vocab_size")} | {"num_hidden_layers": 1}
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags["speculative_draft_model_path"] = tmp_path
    with LLM(folder, speculative_algorithm=algorithm, **flags) as llm:
        always_draft(llm)
        tune(llm, overlaps_drafts=True)
        assert [llm.chat(chat, params)[0]["token_ids"] for chat in chats] == expected
        totals = llm._engine.scheduler.totals
        assert 0 < totals.accepted_tokens < totals.proposed_tokens and totals.cached_tokens


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "smolvlm"])
def test_warming_up_takes_the_largest_image_with_dummy_weights(vision_checkpoint, family):
    with LLM(vision_checkpoint(family), dummy_weight=True, **TINY_POOL) as llm:
        worker = llm._engine.executor
        image = worker.runner.images.largest_image()
        assert image.length >= 0.8 * worker.capacity.images.max_tokens
        worker.submit(*image_plans(worker.capacity, image))
        assert worker.collect().tokens[0] >= 0


@pytest.mark.parametrize("plain_user_text", [False, True])
def test_a_typed_placeholder_takes_no_image(vision_checkpoint, plain_user_text):
    with LLM(vision_checkpoint("smolvlm"), plain_user_text=plain_user_text, **TINY_POOL) as llm:
        chat = llm._with_images(Chat([user("<image>", A, "<image><image>", C, "<image>")]))
        _, ids, images = llm._encoder.tokenize(Submission(chat, PARAMS), 512)
    assert ids.count(IMAGE_TOKEN) == 16 * len(images) + (0 if plain_user_text else 4)
    for image in images:
        assert ids[image.start - 1] > IMAGE_TOKEN and ids[image.start : image.stop] == [IMAGE_TOKEN] * 16


def test_pillow_images_and_odd_sizes(vision_checkpoint):
    with LLM(vision_checkpoint("qwen3_vl"), **TINY_POOL) as llm:
        parts = [{"type": "image_pil", "image_pil": A}, {"type": "image", "image": A}, user(A)["content"][0]]
        outputs = llm.chat([[{"role": "user", "content": [part]}] for part in parts], PARAMS)
        assert outputs[0]["token_ids"] == outputs[1]["token_ids"] == outputs[2]["token_ids"]
        for size in (1, 1), (3, 3), (40, 3), (1, 30):
            assert llm.chat([user(picture(0, size))], PARAMS)[0]["finish_reason"] == "length"
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] doesn't suit .* 200 times"):
            llm.chat([user(picture(0, (1, 300)))])


@pytest.mark.parametrize("flags", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_without_its_tower_a_model_serves_text(vision_checkpoint, flags):
    with LLM(folder := vision_checkpoint("qwen3_vl"), **flags, **TINY_POOL) as llm:
        assert "tower" not in llm._engine.executor.memory.parts
        assert_like_transformers(llm, Reference(folder), ["Only text"])
        with pytest.raises(RequestError, match="takes only text"):
            llm.chat([user(A)])


def test_the_memory_plan_has_the_tower_and_follows_max_pixels(vision_checkpoint):
    parts = []
    for most in 64 * 30, 64 * 300:
        with LLM(vision_checkpoint("qwen3_vl"), mm_processor_kwargs={"max_pixels": most}, **TINY_POOL) as llm:
            parts.append(llm._engine.executor.memory.parts)
            tokens = llm.chat([user(picture(0, (400, 400)))], PARAMS)[0]["prompt_tokens"]
            assert 0.8 * most / 64 < tokens - 20 <= most / 64
    assert parts[0]["tower"] == parts[1]["tower"] > 0 and parts[0]["images"] < parts[1]["images"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: edit_tensors(
                folder, lambda all: {k: v for k, v in all.items() if "merger" not in k}
            ),
            "lacks the tensor visual.merger",
        ),
        (lambda folder: edit_json(folder / "config.json", image_token_id=5000), "beyond the vocabulary"),
        (lambda folder: edit_json(folder / "config.json", image_token_id=290), "has no token 290"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", max_pixels="many"), "bad value"),
    ],
)
def test_a_tower_that_cannot_run_is_refused_with_the_way_around(vision_checkpoint, tmp_path, damage, message):
    damage(folder := shutil.copytree(vision_checkpoint("qwen3_vl"), tmp_path / "copy"))
    with pytest.raises(StartupError, match=f"{message}.*--language-model-only"):
        LLM(folder, **TINY_POOL)
    LLM(folder, language_model_only=True, **TINY_POOL).close()


def test_a_template_that_drops_strings_gets_parts(vision_checkpoint):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with LLM(vision_checkpoint("smolvlm"), chat_template=template, **TINY_POOL) as llm:
        assert llm.chat([{"role": "user", "content": "Hello"}], PARAMS)[0]["prompt_tokens"] == 5


def test_a_template_that_drops_an_image_is_an_error(vision_checkpoint):
    with LLM(vision_checkpoint("smolvlm"), chat_template="{{ messages[-1].content }}", **TINY_POOL) as llm:
        chat = [user(A), {"role": "assistant", "content": "So"}, user("Well?")]
        with pytest.raises(RequestError, match=r"leaves out the image in messages\[0\].content\[0\]"):
            llm.chat(chat)


def as_qwen2_5_is_published(folder):
    """A flat config, in which rope is of the type "mrope", and pixel counts in place of `size`."""
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (folder / "config.json").write_text(json.dumps(text | config))
    edit_json(folder / "preprocessor_config.json", remove=["size"], min_pixels=256, max_pixels=64 * 30)


def as_qwen3_moe_is_published(folder):
    """Stacks of [experts, K, N], with the processor's settings where transformers 5 nests them."""

    def transposed(tensors):
        stacks = stacked_experts(tensors)
        shapes = {(4, 48, 64), (4, 64, 24)}
        return stacks | {name: one.mT.contiguous() for name, one in stacks.items() if one.shape in shapes}

    edit_tensors(folder, transposed)
    edit_json(
        folder / "processor_config.json",
        image_processor=json.loads((old := folder / "preprocessor_config.json").read_text()),
    )
    old.unlink()


@pytest.mark.parametrize(
    ("family", "publish"),
    [("qwen2_5_vl", as_qwen2_5_is_published), ("qwen3_vl_moe", as_qwen3_moe_is_published)],
)
def test_published_spellings(vision_checkpoint, tmp_path, family, publish):
    publish(folder := shutil.copytree(vision_checkpoint(family), tmp_path / "copy"))
    with LLM(folder, **TINY_POOL) as llm:
        assert_like_transformers(llm, Reference(vision_checkpoint(family)), [A, "What?"])


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_bfloat16_stays_near_float32(vision_checkpoint, family):
    with LLM(folder := vision_checkpoint(family), **TINY_POOL | {"dtype": "bfloat16"}) as llm:
        (output,) = llm.chat([user(A, "What?")], PARAMS)
    exact = Reference(folder).logprobs([A, "What?"], output["token_ids"])[1]
    errors = [
        abs(row[one["token_id"]] - one["logprob"]) for row, one in zip(exact, output["logprobs"], strict=True)
    ]
    assert max(errors) < 0.15


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_tritons_kernels_on_steps_padded_as_for_graphs(vision_checkpoint, replayed, family):  # noqa: F811
    with LLM(folder := vision_checkpoint(family), max_prefill_length=24, **TINY_POOL) as llm:
        assert_like_transformers(
            llm, Reference(folder), [A, "What is in this picture? Say it briefly."], ["Text"]
        )
        assert_like_transformers(llm, Reference(folder), ["Text again"])
    assert any(plan.num_decodes for _, plan in replayed) and not any(plan.images for _, plan in replayed)
