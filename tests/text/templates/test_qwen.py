"""What the server finds out from a template like those of Qwen3.5 to 3.8, with no flag given."""

import pytest

from minisgl.core import RequestError
from minisgl.core.messages import Chat
from minisgl.core.tools import ToolOffer
from minisgl.text.templates.efforts import effort_substitutes
from tests.text.qwen_template import QWEN_TEMPLATE
from tests.text.test_model_formats import HI, TOOLS, Exchange, F

CALL = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def exchange(tiny_llama):
    def of(messages, **variables):
        chat = Chat(messages, variables, tools=ToolOffer(TOOLS))
        return Exchange(tiny_llama, chat, "added", chat_template=QWEN_TEMPLATE)

    return of


def test_a_reply_starts_inside_its_thought_unless_thinking_is_off(exchange):
    assert exchange([HI]).read(f"Hm\n</think>\n\nSo\n\n{CALL}") == ("Hm", "So", [F])
    assert exchange([HI], enable_thinking=False).read(f"So\n\n{CALL}") == ("", "So", [F])


def test_an_agents_history_fits_and_keeps_the_thoughts_of_its_current_turn(exchange):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "x"}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be"}]},
        {"role": "developer", "content": "brief"},
        HI,
        {"role": "assistant", "content": "Yes?", "reasoning_content": "Old"},
        {"role": "user", "content": [{"type": "text", "text": "Find"}]},
        {"role": "assistant", "content": None, "reasoning": "New", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Found"},
        {"role": "system", "content": "Hurry"},
    ]
    assert exchange(messages).prompt == (
        "[tools]f,fg[system]Be\n\nbrief[user]Hi[assistant]Yes?[user]Find[assistant]<think>\nNew\n</think>\n\n"
        "<tool_call><function=f><parameter=a>x</parameter></function></tool_call>"
        "[tool]Found\n\n<system>\nHurry\n</system>[assistant]<think>\n"
    )


@pytest.mark.parametrize(
    ("asked", "shown"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(exchange, asked, shown):
    assert exchange([HI], reasoning_effort=asked).prompt.startswith(f"({shown})")


@pytest.mark.parametrize("effort", ["huge", ["high"]])
def test_an_unknown_effort_is_left_for_the_template_to_refuse(exchange, effort):
    with pytest.raises(RequestError, match="Unknown effort"):
        exchange([HI], reasoning_effort=effort)


@pytest.mark.parametrize("takes", [True, False])
def test_no_effort_is_replaced_where_the_template_takes_all_or_none(takes):
    assert effort_substitutes(lambda _: takes) == {}
