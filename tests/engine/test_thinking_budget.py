"""Reasoning is closed at its budget, and the answer follows."""

import json

import pytest

from minisgl import LLM, RequestError, SamplingParams
from tests.checkpoints import CHAT_TEMPLATE, byte_tokenizer, write_checkpoint

A = ord("a")
HELLO = [{"role": "user", "content": "Say <think> twice"}]
OPENS = CHAT_TEMPLATE + "{# </think> #}{% if opening is defined %}{{ opening }}{% endif %}"


@pytest.fixture(scope="module", params=["one token", "text", "speculation"])
def llm(request, tmp_path_factory):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = OPENS
    if request.param != "text":
        tokenizer.add_tokens(["<think>", "</think>"])
    folder = write_checkpoint(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer)
    algorithm = "ngram" if request.param == "speculation" else None
    with LLM(folder, "float32", num_pages=1024, speculative_algorithm=algorithm) as llm:
        yield llm
        assert not llm._engine.constraints


def only_a(budget, **changes):
    return SamplingParams(
        **{"max_tokens": 70, "logit_bias": {A: 100}} | changes, thinking_token_budget=budget
    )


def chat(llm, params, opening="<think>\n"):
    return llm.chat(HELLO, params, {"opening": opening})


@pytest.mark.parametrize("budget", [0, 1, 15, 16, 17, 50])
def test_the_thought_has_exactly_its_budget_and_the_answer_follows(llm, budget):
    for output in chat(llm, only_a(budget, n=2)):
        assert output.get("reasoning", "") == "a" * budget
        assert set(output["text"]) == {"a"} and len(output["token_ids"]) == 70


@pytest.mark.parametrize("opening", ["", "<think>\n\n</think>\n\n"])
def test_a_reply_without_reasoning_is_left_alone(llm, opening):
    assert chat(llm, only_a(3), opening)[0]["text"] == "a" * 70


def test_minus_one_is_no_limit_and_less_is_refused(llm):
    assert chat(llm, only_a(-1))[0]["reasoning"] == "a" * 70
    with pytest.raises(RequestError, match="thinking_token_budget must be"):
        only_a(-2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (" <think>aaaaaaaa", " <think>aaaaaaaaaaaa</think>a"),
        ("<think>a</think>", "<think>a</think>" + "a" * 30),
        ("No <think>", "No <think>" + "a" * 30),
    ],
)
def test_the_model_may_open_the_thought_and_may_close_it_sooner(llm, monkeypatch, words, expected):
    def say_the_words(logits, plan, lengths):
        for row, length in enumerate(lengths[: plan.num_sampled].tolist()):
            logits[row, ids[length - 1] if length <= len(ids) else A] += 100

    ids = llm.tokenizer.encode(words)
    monkeypatch.setattr(llm._engine.executor.sampler, "add_biases", say_the_words)
    (output,) = llm.generate([1], SamplingParams(max_tokens=60, thinking_token_budget=12))
    assert output["text"].startswith(expected)


def test_a_plain_prompt_that_has_opened_the_thought(llm):
    for prompt in ("<think>So", llm.tokenizer.encode("<think>So")):
        assert llm.generate(prompt, only_a(4))[0]["text"].startswith("aaaa</think>aa")


def test_a_schema_holds_after_a_thought_that_is_cut_in_a_character(llm):
    three_bytes = {0xE4: 100, 0xB8: 90}
    schema = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "maxProperties": 1}
    (output,) = chat(llm, only_a(4, logit_bias=three_bytes, json_schema=schema, max_tokens=200))
    assert (output["reasoning"], json.loads(output["text"])) == ("丸丸", {"x": 1})
