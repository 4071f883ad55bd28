"""A hybrid model as people use it: chats, choices, constraints and faults, on top of its recurrent state."""

import json
import string

import pytest
import torch

from benchmarks.features.conversations import Conversations, reusable_tokens
from minisgl import LLM, SamplingParams, StartupError
from minisgl.core.messages import Request
from minisgl.core.plan import Capacity, StepResult
from minisgl.scheduler.scheduler import Scheduler
from tests.checkpoints import byte_tokenizer, write_checkpoint
from tests.engine.test_recovery import FLAGS, stream
from tests.faults import faulty_server
from tests.reference import random_prompts, reference_model
from tests.text.qwen_template import QWEN_TEMPLATE
from tests.worker.test_deterministic import alone_and_amid_traffic

# Letters alone, so that a reply's text gives the same tokens when it is sent back.
LETTERS = dict.fromkeys(string.ascii_lowercase.encode(), 30)
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def greedy(max_tokens, **fields):
    return SamplingParams(0, max_tokens=max_tokens, **{"logprobs": 0, "ignore_eos": True} | fields)


def said(role, text):
    return {"role": role, "content": text}


def text(length, seed):
    letters = torch.randint(97, 123, [length], generator=torch.Generator().manual_seed(seed))
    return bytes(letters.tolist()).decode()


def logprobs(entries):
    return [entry["logprob"] for entry in entries]


def assert_same(output, expected):
    """A stale state may well give the same tokens, but not the same logprobs."""
    assert output["token_ids"] == expected["token_ids"]
    assert logprobs(output["logprobs"]) == pytest.approx(logprobs(expected["logprobs"]), abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = QWEN_TEMPLATE
    folder = tmp_path_factory.mktemp("hybrid")
    return write_checkpoint(folder, "qwen3_5", tokenizer=tokenizer, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, "float32", device="cpu", num_pages=512, page_size=16, max_running_requests=8) as llm:
        yield llm


@pytest.fixture(scope="module")
def uncached(folder):
    with LLM(
        folder, "float32", device="cpu", num_pages=8192, cache_type="naive", max_running_requests=8
    ) as llm:
        yield llm


def converse(llm, uncached, system, turns, params, **variables):
    """Checks each turn's output against an uncached one. Returns them, and what each could have reused."""
    messages, chats, outputs = [said("system", system)], [], []
    for turn in range(turns):
        chats.append(messages := [*messages, said("user", text(40 + turn, seed=turn))])
        outputs += llm.chat(messages, params, variables)
        reply = said("assistant", outputs[-1]["text"]) | {
            "reasoning_content": outputs[-1].get("reasoning", "")
        }
        messages = [*messages, reply]
    for output, expected in zip(outputs, uncached.chat(chats, params, variables), strict=True):
        assert_same(output, expected)
    prompts = llm.tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False, **variables
    )
    assert [len(prompt) for prompt in prompts] == [output["prompt_tokens"] for output in outputs]
    return outputs, list(reusable_tokens(zip(prompts, (one["token_ids"] for one in outputs), strict=True)))


def test_a_chat_whose_template_drops_thoughts_reuses_nine_tenths_of_what_it_could(llm, uncached):
    params = greedy(12, thinking_token_budget=6, logit_bias=LETTERS)
    outputs, reusable = converse(llm, uncached, text(300, seed=100), 10, params)
    assert all(len(output["reasoning"]) == 6 and output["text"] for output in outputs)
    assert reusable[1:] == [output["prompt_tokens"] - len(["<think>", "\n"]) for output in outputs[:-1]]
    assert 0.9 * sum(reusable) <= sum(output["cached_tokens"] for output in outputs) <= sum(reusable)


@pytest.mark.slow
def test_a_chat_that_keeps_its_replies_resumes_inside_them(llm, uncached):
    params, variables = greedy(40, logit_bias=LETTERS), {"enable_thinking": False, "preserve_thinking": True}
    outputs, reusable = converse(llm, uncached, text(300, seed=101), 4, params, **variables)
    for last, output, most in zip(outputs, outputs[1:], reusable[1:], strict=False):
        assert max(last["prompt_tokens"], 0.9 * most) < output["cached_tokens"] <= most


@pytest.mark.parametrize(("states", "keeps_thoughts"), [(48, False), (36, False), (36, True)])
def test_conversations_keep_their_snapshots_with_a_little_over_two_blocks_each(states, keeps_thoughts):
    scheduler, sent = Scheduler(Capacity(2000, 16, 16, 4096, 2048, 2048, num_states=states)), []

    def send_next(client):
        if turn := next(client, None):
            scheduler.add(
                Request(len(sent), turn.prompt, greedy(turn.max_tokens, logprobs=None), 0, frozenset())
            )
            sent.append((client, turn))

    for client in Conversations(count=16, system=256, keeps_thoughts=keeps_thoughts).clients():
        send_next(client)
    while not scheduler.is_idle:
        for event in scheduler.commit(StepResult([99] * scheduler.plan().num_sampled)):
            client, turn = sent[event.id]
            turn.reply += event.token_ids
            turn.cached_tokens = event.num_cached_tokens
            if event.finish_reason:
                send_next(client)
    reusable = sum(reusable_tokens((turn.prompt, turn.reply) for _, turn in sent))
    assert sum(turn.cached_tokens for _, turn in sent) >= 0.9 * reusable


@pytest.mark.parametrize("together", [False, True])
def test_requests_behind_one_system_prompt_resume_where_they_part(llm, uncached, together):
    system = said("system", text(200, seed=102 + together))
    chats = [[system, said("user", letter + text(90, seed=0))] for letter in "abcd"]
    outputs = llm.chat(chats, greedy(3)) if together else [llm.chat(one, greedy(3))[0] for one in chats]
    shared = len("[system][user]") + 200
    # Only the second request shows where they part.
    assert [output["cached_tokens"] for output in outputs[2:]] == [shared // 16 * 16] * 2
    for output, expected in zip(outputs, uncached.chat(chats, greedy(3)), strict=True):
        assert_same(output, expected)


def test_choices_compute_their_prompt_once(llm, uncached):
    prompt, params = text(100, seed=104), SamplingParams(1.0, n=4, seed=1, max_tokens=5, logprobs=0)
    outputs = llm.generate(prompt, params)
    assert [output["cached_tokens"] for output in outputs] == [0, 96, 96, 96]
    assert len({output["text"] for output in outputs}) == 4
    for output, expected in zip(outputs, uncached.generate(prompt, params), strict=True):
        assert_same(output, expected)


def test_an_aborted_request_frees_its_state_and_leaves_a_right_snapshot(llm, uncached):
    """A stop string ends a request by an abort, while its next step is already running."""
    prompt, params = text(90, seed=105), greedy(24, logit_bias=LETTERS)
    [whole] = uncached.generate(prompt, params)
    [stopped] = llm.generate(prompt, greedy(24, logit_bias=LETTERS, stop=[whole["text"][8:14]]))
    assert stopped["finish_reason"] == "stop" and whole["text"].startswith(stopped["text"])
    cache = llm._engine.scheduler.cache
    assert cache.blocks.num_available == cache.capacity.num_states
    [again] = llm.generate(prompt + whole["text"], params)
    assert again["cached_tokens"] > len(prompt)
    assert_same(again, uncached.generate(prompt + whole["text"], params)[0])


def test_logprobs_of_a_cached_prompt_and_its_reply_equal_transformers(llm, folder):
    [prompt] = random_prompts([80])
    llm.generate([prompt], greedy(1))
    [output] = llm.generate([prompt], greedy(5, prompt_logprobs=0))
    tokens = torch.tensor(prompt + output["token_ids"])
    with torch.no_grad():
        logits = reference_model(folder)(tokens[None, :-1]).logits[0]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
    assert logprobs(output["prompt_logprobs"][1:] + output["logprobs"]) == pytest.approx(expected, abs=1e-4)


def test_a_schema_and_a_forced_call_follow_the_reasoning(llm):
    chat, fields = [said("user", "Well?")], {"thinking_token_budget": 4, "logit_bias": LETTERS}
    [answer] = llm.chat(chat, greedy(80, json_schema=SCHEMA | {"additionalProperties": False}, **fields))
    assert json.loads(answer["text"]) in ({"a": "x"}, {"a": "y"})
    [calling] = llm.chat(chat, greedy(80, **fields), None, TOOLS, "required", parallel_tool_calls=False)
    [call] = calling["tool_calls"]
    assert call["function"]["name"] == "f"
    assert json.loads(call["function"]["arguments"]) in ({"a": "x"}, {"a": "y"})
    assert len(answer["reasoning"]) == len(calling["reasoning"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_mode_gives_the_same_bits_batched_chunked_cached_and_preempted(folder, dtype):
    alone, crowded = alone_and_amid_traffic(folder, dtype, deterministic=True)
    assert alone == crowded


def test_a_hybrid_is_refused_as_a_draft_model(folder):
    with pytest.raises(StartupError, match="can't be a hybrid model"):
        LLM(folder, speculative_algorithm="draft", speculative_draft_model_path=folder)


@pytest.mark.slow
def test_a_stream_outlives_its_workers_death_and_no_lost_snapshot_is_used(folder, tmp_path, uncached):
    prompt = text(70, seed=106)
    fault = """
        if 110 in plan.lengths and once("kill"):
            os.kill(os.getpid(), 9)
    """
    fields = {"seed": 3, "max_tokens": 60, "ignore_eos": True, "frequency_penalty": 0.5, "temperature": 1.0}
    with faulty_server(folder, tmp_path, fault, *FLAGS) as server:
        (first, last), (second, cached) = (stream(server, prompt=prompt, **fields) for _ in range(2))
        assert "Replacing the workers" in server.log
    assert last["usage"]["completion_tokens"] == 60
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert first == second == uncached.generate(prompt, fields)[0]["text"]
