"""Conversations whose roles or call ids a template doesn't take as they come."""

import re

import pytest

from minisgl.core import RequestError
from minisgl.core.messages import Chat
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.templates.chat_template import ChatTemplate
from tests.checkpoints import byte_tokenizer
from tests.mistral_files import write_mistral_files
from tests.text.tokenization.test_tekken import encoder_of, prompt_of

SHOW = "[{{ m.role }}]{{ m.content }}{{ '()' if m.tool_calls }}"
TOOLS = "{{ tools[0].function.name if tools }}"
EACH = "{% for m in messages %}" + SHOW + "{% endfor %}"
TEMPLATES = {
    "shows the first": "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    + SHOW
    + "{% endfor %}",
    "refuses a later one": "{{ raise_exception('No') if 'system' in messages[1:] | map(attribute='role') }}"
    + EACH,
    "moves them up": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}" + SHOW + "{% endfor %}",
    "has no system role": "{{ raise_exception('No') if 'system' in messages | map(attribute='role') }}"
    + EACH,
    # As Mistral's: one system message, then user and assistant in turn, and ids of nine characters.
    "alternates": "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{% for m in messages %}" + SHOW + "{% set id = m.tool_calls[0].id if m.tool_calls else m.tool_call_id %}"
    "{% if id %}{{ raise_exception('Nine') if id | length != 9 }}#{{ id }}{% endif %}{% endfor %}",
}
CALL = {"id": "call_0123456789ab", "function": {"name": "f"}}
HISTORY = [
    {"role": "system", "content": "text_0"},
    {"role": "system", "content": "text_1"},
    {"role": "user", "content": "text_2"},
    {"role": "user", "content": "text_3"},
    {"role": "system", "content": "text_4"},
    {"role": "assistant", "content": "text_5", "tool_calls": [CALL]},
    {"role": "tool", "content": "text_6", "tool_call_id": CALL["id"]},
    {"role": "developer", "content": "text_7"},
    {"role": "user", "content": "text_8"},
    {"role": "assistant", "content": "text_9"},
    {"role": "system", "content": "text_10"},
    {"role": "user", "content": "text_11"},
]
HI = {"role": "user", "content": "Hi"}


def renderer(source):
    template = ChatTemplate(byte_tokenizer(), source)
    return lambda messages: template.render(Chat(messages, tools=ToolOffer([Tool("f")])))


def texts(prompt):
    return re.findall(r"text_\d+", prompt)


@pytest.mark.parametrize("tools", [TOOLS, ""], ids=["knows tools", "tools as text"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_reaches_the_model_and_leaves_the_prefix_alone(name, tools):
    render = renderer(tools + TEMPLATES[name])
    whole = render(HISTORY)
    assert texts(whole) == [message["content"] for message in HISTORY]
    for count in range(3, len(HISTORY)):
        earlier = render(HISTORY[:count])
        assert whole.startswith(earlier[: earlier.index(HISTORY[count - 1]["content"])])


def test_a_system_turn_after_a_result_starts_no_user_turn():
    prompt = renderer(TOOLS + TEMPLATES["shows the first"])(HISTORY[:8])
    assert prompt.startswith("f[system]text_0\n\ntext_1[user]text_2[user]text_3")
    assert prompt.endswith("[tool]text_6\n\n<system>\ntext_7\n</system>")


def test_a_template_that_takes_any_order_gets_the_messages_as_they_are():
    prompt = renderer(TOOLS + EACH + "{{ messages[6].tool_call_id if messages[6] }}")(HISTORY)
    shown = "".join(f"[{one['role']}]{one['content']}" for one in HISTORY).replace("developer", "system")
    assert prompt == f"f{shown}{CALL['id']}".replace("text_5", "text_5()")


def test_a_call_and_its_result_get_the_same_short_id():
    call, result = re.findall(r"#(\w{9})", renderer(TOOLS + TEMPLATES["alternates"])(HISTORY))
    assert call == result


def test_mistral_common_gets_every_turn(tmp_path):
    prompt = prompt_of(encoder_of(write_mistral_files(tmp_path)[1]), HISTORY)
    assert texts(prompt) == [message["content"] for message in HISTORY]


@pytest.mark.parametrize("rest", [[], ["Be brief"]])
def test_the_billing_header_is_dropped_from_system_messages_alone(rest):
    render, header = renderer(TOOLS + EACH), "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"
    system = {"role": "system", "content": [{"type": "text", "text": text} for text in [header, *rest]]}
    assert render([system, HI]) == render([*(system | {"content": text} for text in rest), HI])
    assert header in render([HI | {"content": header}])


def test_an_image_is_a_note_in_a_result_and_refused_from_the_user():
    render = renderer(TOOLS + EACH)
    parts = [{"type": "text", "text": "Saved"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "[tool]Saved\n[An image was left out" in render([HI, HISTORY[5], HISTORY[6] | {"content": parts}])
    with pytest.raises(RequestError, match="takes only text"):
        render([HI | {"content": parts}])
