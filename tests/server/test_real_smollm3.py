"""SmolLM3-3B on its real weights, which need 14 GB on a CPU. Runs on request:

MINISGL_SMOLLM3=HuggingFaceTB/SmolLM3-3B pytest tests/server/test_real_smollm3.py -n 0 -m slow -rP
"""

import json
import os
import subprocess
import sys

import openai
import pytest

from tests import servers

MODEL, PATIENCE = os.environ.get("MINISGL_SMOLLM3"), 1800
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not MODEL, reason="real weights run on request"),
    pytest.mark.timeout(PATIENCE),
]
FLAGS = ["--num-pages", "2048"]
QUESTION = {"role": "user", "content": "What is 6 times 7? Answer with just the number."}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WEATHER = {
    "name": "get_temperature",
    "description": "Get the current temperature in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def test_the_check_passes():
    command = [sys.executable, "-m", "minisgl", "check", MODEL, *FLAGS]
    result = subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def chat():
    """The server starts after the check has ended, so that only one of them holds the weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(servers, "PATIENCE", PATIENCE)
        with servers.Server(MODEL, *FLAGS, env={"OMP_NUM_THREADS": str(os.cpu_count())}) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", timeout=PATIENCE, max_retries=0)

            def reply(messages, **fields):
                (choice,) = client.chat.completions.create(
                    model=MODEL, messages=messages, temperature=0, max_tokens=1200, **fields
                ).choices
                print(choice.message.model_dump(exclude_none=True))
                return choice

            yield reply


@pytest.mark.parametrize(
    ("system", "fields"),
    [([{"role": "system", "content": "/no_think"}], {}), ([], {"extra_body": NO_THINKING})],
    ids=["/no_think", "enable_thinking"],
)
def test_thinking_can_be_turned_off(chat, system, fields):
    choice = chat([*system, QUESTION], **fields)
    assert "42" in choice.message.content and "think>" not in choice.message.content
    assert choice.finish_reason == "stop" and not getattr(choice.message, "reasoning_content", None)


def test_it_calls_a_tool_and_answers_from_the_result(chat):
    messages = [{"role": "user", "content": "What is the temperature in Oslo now?"}]
    fields = {"tools": [{"type": "function", "function": WEATHER}], "extra_body": NO_THINKING}
    choice = chat(messages, **fields)
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Oslo"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    choice = chat(messages, **fields)
    assert choice.finish_reason == "stop" and "17" in choice.message.content


def test_it_thinks_by_default(chat):
    choice = chat([QUESTION])
    assert choice.message.reasoning_content.strip() and "42" in choice.message.content
    assert choice.finish_reason == "stop"
    assert "think>" not in choice.message.reasoning_content + choice.message.content
