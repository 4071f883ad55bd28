"""Templates that take tools, and yet would leave out past calls or the tools themselves, as SmolLM3's."""

import pytest

from minisgl.core import RequestError
from minisgl.core.messages import Chat
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.templates.chat_template import ChatTemplate
from tests.checkpoints import byte_tokenizer

TEMPLATE = (
    "{% if tools and '/own_header' not in messages[0].content %}({{ tools[0].function.name }}){% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
OFFER = ToolOffer([Tool("weather")])
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": "1"},
]
SHOWN = (
    '[user]Hi[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    "[user]<tool_response>\nRain\n</tool_response>"
)


@pytest.fixture(scope="module")
def render():
    return ChatTemplate(byte_tokenizer(), TEMPLATE).render


def test_past_calls_are_written_into_the_messages_and_the_template_keeps_the_tools(render):
    assert render(Chat(HISTORY, tools=OFFER)) == f"(weather){SHOWN}"
    assert render(Chat(HISTORY)) == SHOWN
    system = {"role": "system", "content": "Be brief"}
    assert render(Chat([system, *HISTORY], tools=OFFER)) == f"(weather)[system]Be brief{SHOWN}"


def test_a_system_message_that_hides_the_tools_gets_them_as_text(render):
    prompt = render(Chat([{"role": "system", "content": "/own_header"}, *HISTORY], tools=OFFER))
    assert '<tools>\n{"type": "function", "function": {"name": "weather"' in prompt
    assert prompt.endswith(SHOWN)


def test_a_second_list_of_tools_is_refused(render):
    with pytest.raises(RequestError, match="xml_tools"):
        render(Chat(HISTORY, tools=OFFER, template_kwargs={"xml_tools": [{"name": "other"}]}))
