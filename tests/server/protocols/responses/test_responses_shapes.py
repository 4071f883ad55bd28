"""Every kind of tool and item that OpenAI's SDK can send to /v1/responses."""

import json
import logging
import typing
from collections.abc import Iterable

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from minisgl.server.protocols.common.custom_tools import InputStream
from minisgl.server.protocols.responses.api import UNSUPPORTED, ResponsesBody
from tests.server.calls import HI, refusal
from tests.server.played import WEATHER, text_output
from tests.server.protocols.responses.turns import calls, in_turns

FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "edit", "description": "Edits a file.", "format": GRAMMAR}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [FUNCTION, CUSTOM]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": WEATHER}
BUILT_IN = [SEARCH, {"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"}]
TOOLS = [FUNCTION, CUSTOM, NAMESPACE, *BUILT_IN, {"type": "web_search", "external_web_access": False}]
OSLO, PATCH = {"city": "Oslo"}, 'a "b"\n\\ é 🦊'
NEW_FILE = {"type": "create_file", "path": "a", "diff": "+b"}
REQUEST = get_type_hints(ResponseCreateParamsStreaming)


def names(chat):
    return [tool.name for tool in chat.tools.tools] if chat.tools else []


@pytest.mark.parametrize(
    ("function", "arguments", "item", "output"),
    [
        ("sky__weather", OSLO, {"type": "function_call", "name": "weather", "namespace": "sky"}, "Snow"),
        ("edit", {"input": PATCH}, {"type": "custom_tool_call", "name": "edit", "input": PATCH}, "Snow"),
        ("sky__edit", {"input": ""}, {"type": "custom_tool_call", "namespace": "sky", "input": ""}, "Snow"),
        (
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            [{"stdout": "Snow"}],
        ),
        ("apply_patch", NEW_FILE, {"type": "apply_patch_call", "operation": NEW_FILE}, "Snow"),
        ("local_shell", {"type": "exec", "env": {}, "command": ["ls"]}, {"type": "local_shell_call"}, "Snow"),
    ],
)
def test_a_call_comes_in_its_tools_shape_and_goes_back_as_it_was_written(function, arguments, item, output):
    async def scenario(turns):
        turns.script += [calls(function, json.dumps(arguments))] * 2
        [whole] = (await turns.create(tools=TOOLS)).output
        _, _, added, *pieces, done, completed = await turns.events(tools=TOOLS)
        assert (added.item.id, [done.item]) == (done.item.id, completed.response.output)
        assert item.items() <= whole.to_dict().items()
        assert done.item.to_dict() == whole.to_dict() | {"id": done.item.id}
        if whole.type == "custom_tool_call":
            assert [piece.delta for piece in pieces[:-1]] == [*whole.input]
            assert (pieces[-1].type, pieces[-1].input) == (
                "response.custom_tool_call_input.done",
                whole.input,
            )
        result = {"type": f"{whole.type}_output", "call_id": whole.call_id, "output": output}
        await turns.create(input=[*HI, whole, result], tools=TOOLS, store=False)
        _, reply, report = turns.chats[-1].messages
        [call] = reply["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (function, arguments)
        assert (report["tool_call_id"], "Snow" in report["content"]) == (call["id"], True)
        assert turns.chats[-1].tools == turns.chats[0].tools

    in_turns(scenario)


def test_the_model_is_told_what_namespaces_and_custom_tools_say_and_the_log_what_is_left_out(caplog):
    async def scenario(turns):
        for _ in range(2):
            assert len((await turns.create(tools=TOOLS)).tools) == len(TOOLS) - 1
        offered = {tool.name: tool for tool in turns.chats[0].tools.tools}
        assert [*offered] == [
            "weather",
            "edit",
            "sky__weather",
            "sky__edit",
            *(one["type"] for one in BUILT_IN),
        ]
        assert "Outdoors." in offered["sky__weather"].description
        assert GRAMMAR["definition"] in offered["edit"].parameters["properties"]["input"]["description"]

    with caplog.at_level(logging.WARNING):
        in_turns(scenario)
    assert caplog.text.count("hosted tool web_search") == 1


def test_tools_that_a_search_found_or_an_item_brought_can_be_called():
    async def scenario(turns):
        turns.script += [calls("tool_search", json.dumps(OSLO)), calls("sky__weather", json.dumps(OSLO))]
        brought = {"type": "additional_tools", "role": "developer", "tools": [SEARCH]}
        first = await turns.create(input=[brought, *HI])
        [search] = first.output
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", OSLO)
        found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [NAMESPACE]}
        [call] = (await turns.create(input=[found], previous_response_id=first.id)).output
        assert (call.namespace, call.name) == ("sky", "weather")
        assert names(turns.chats[1]) == ["tool_search", "sky__weather", "sky__edit"]
        assert turns.chats[1].messages[-1]["content"] == "Tools found: sky__weather, sky__edit"

    in_turns(scenario)


def test_a_loop_as_codex_sends_it_only_adds_to_the_prompt():
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": f"msg_{role}", "role": role, "content": parts}

    request = {
        "tools": TOOLS,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"turn_id": "1"}, "thinking_token_budget": 5},
    }
    items = [
        message("developer", "You write code.", "Stay here."),
        message("user", "In /a"),
        message("user", "Go"),
    ]
    picture = [{"type": "input_text", "text": "Look:"}, {"type": "input_image", "image_url": "data:,"}]

    async def scenario(turns):
        turns.script.append([text_output(reasoning="Hm."), *calls("sky__weather", json.dumps(OSLO))])
        events = await turns.events(input=items, **request)
        thought, call = (one.item.to_dict() for one in events if one.type == "response.output_item.done")
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": picture}
        await turns.events(input=[*items, thought | {"encrypted_content": None}, call, result], **request)
        first, second = turns.chats
        *start, reply, report = second.messages
        assert (start, second.tools, reply["reasoning_content"]) == (first.messages, first.tools, "Hm.")
        assert report["content"].startswith("Look:\n[An image was left out")
        assert turns.params.thinking_token_budget == 5

    in_turns(scenario)


def test_bad_tools_and_items_are_refused_before_they_are_multiplied_or_sent_on():
    many = [FUNCTION | {"name": f"f{index}"} for index in range(513)]
    allowed = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "sky"}] * 513}

    async def scenario(turns):
        for fields, param in [
            ({"tools": [NAMESPACE | {"name": "a" * 128}]}, "tools"),
            ({"tools": [NAMESPACE | {"tools": [NAMESPACE]}]}, "tools"),
            ({"tools": [CUSTOM | {"description": 5}]}, "tools"),
            ({"input": [{"type": "additional_tools", "tools": many}]}, "input[0].tools"),
            ({"tools": TOOLS, "tool_choice": allowed}, "tool_choice"),
            ({"input": [{"type": "shell_call", "call_id": "c", "action": "{}"}]}, "input[0]"),
            ({"input": [{"type": ["message"]}]}, "input[0]"),
        ]:
            assert refusal(await turns.post(**fields))["param"] == param
        assert turns.chats == []

    in_turns(scenario)


def test_a_choice_finds_its_tool():
    async def scenario(turns):
        for choice, name in [
            ({"type": "function", "name": "weather"}, "weather"),
            ({"type": "function", "name": "weather", "namespace": "sky"}, "sky__weather"),
            ({"type": "function", "name": "sky.weather"}, "sky__weather"),
            ({"type": "custom", "name": "edit"}, "edit"),
            ({"type": "shell"}, "shell"),
        ]:
            await turns.create(tools=TOOLS, tool_choice=choice)
            assert (turns.chats[-1].tools.choice, turns.chats[-1].tools.only) == ("required", name)
        some = [{"type": "namespace", "name": "sky"}, {"type": "web_search"}, {"type": "shell"}]
        await turns.create(tools=TOOLS, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": some})
        assert names(turns.chats[-1]) == ["sky__weather", "sky__edit", "shell"]
        twins = [NAMESPACE, NAMESPACE | {"name": "sea"}]
        unclear = await turns.post(tools=twins, tool_choice={"type": "custom", "name": "edit"})
        assert "namespace" in refusal(unclear)["message"]

    in_turns(scenario)


@pytest.mark.parametrize(
    ("arguments", "text"), [('{"why": 1, "input": "a"}', "a"), ('{"patch": "a"}', '{"patch": "a"}')]
)
def test_custom_input_that_is_written_otherwise_is_not_lost(arguments, text):
    async def scenario(turns):
        turns.script.append(calls("edit", arguments))
        events = await turns.events(tools=[CUSTOM])
        assert [event.delta for event in events if event.type.endswith(".delta")] == [text]
        assert events[-1].response.output[0].input == text

    in_turns(scenario)


@pytest.mark.parametrize("escapes", [False, True])
@pytest.mark.parametrize("size", [1, 2, 5, 7, 100])
def test_custom_input_is_the_same_however_it_is_cut(escapes, size):
    text = PATCH + '\\u0041 \\" \x00\t/\ud7ff\U0010ffff\\'
    arguments, stream = json.dumps({"input": text, "more": "x"}, ensure_ascii=escapes), InputStream()
    pieces = [stream.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    assert "".join(pieces) == text


def test_reasoning_can_be_limited_to_the_current_turn():
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    async def scenario(turns):
        reply = {"role": "assistant", "content": "Yes"}
        for context, kept in (("all_turns", ["Old", "New"]), ("current_turn", [None, "New"])):
            items = [*HI, thought("Old"), reply, *HI, thought("New"), reply]
            await turns.create(input=items, reasoning={"context": context}, text={"verbosity": "low"})
            assert [one.get("reasoning_content") for one in turns.chats[-1].messages[1::2]] == kept
        assert turns.chats[-1].template_kwargs == {"verbosity": "low"}

    in_turns(scenario)


# The rest walks the SDK's types. A member that a new SDK adds fails until it is handled, or listed here.

MARK = "marked"
HOSTED_TOOLS = {
    *("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"),
    *("file_search", "mcp", "code_interpreter", "image_generation", "clock", "programmatic_tool_calling"),
    "tool_search",
}
SEEING_TOOLS = {"computer", "computer_use_preview", "computer_use", "video_read"}
UNSEEN_ITEMS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "mcp_call"),
    *("clock_call", "clock_call_output", "program", "program_output", "reasoning_deadline"),
}
REFUSED_ITEMS = {
    *("compaction", "compaction_trigger", "configuration_update", "computer_call", "computer_call_output"),
    *("video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"),
}
MEDIA = {"input_image", "input_file", "input_audio", "input_video_reference"}
WITHOUT_EFFECT = {
    *("model", "user", "safety_identifier", "service_tier", "access_programs", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options"),
    *("background_options", "image", "max_tool_calls"),  # they tune what is refused or left out
}


def members(hint):
    """The TypedDicts in a union, or in a list of a union."""
    return [hint] if is_typeddict(hint) else [one for part in typing.get_args(hint) for one in members(part)]


def example(hint):
    """A value of that type. An object has its required keys, and those without which it would say nothing."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if is_typeddict(hint):
        plain, marked = get_type_hints(hint), get_type_hints(hint, include_extras=True)
        keys = [key for key in plain if "Required[" in str(marked[key]) or key in ("type", "call_id")]
        return {key: "{}" if key == "arguments" else example(plain[key]) for key in keys}
    if origin is typing.Literal:
        return parts[0]
    if origin in (list, Iterable) or "Sequence" in str(origin):
        return [example(parts[0])]
    if origin is dict or hint is object:
        return {}
    return example(parts[0]) if parts else {str: MARK, int: 1, float: 1.0, bool: False}[hint]


def examples(hint):
    """One for each `type` of each member."""
    for member in members(hint):
        kinds = get_type_hints(member)["type"]
        while not isinstance(typing.get_args(kinds)[0], str):
            kinds = typing.get_args(kinds)[0]
        yield from (example(member) | {"type": kind} for kind in typing.get_args(kinds))


def test_every_field_is_read_refused_or_without_effect():
    assert REQUEST.keys() - {*ResponsesBody.__struct_fields__, *UNSUPPORTED} <= WITHOUT_EFFECT
    assert get_type_hints(*members(REQUEST["text"])).keys() == {"format", "verbosity"}
    summaries = {"summary", "generate_summary"}  # reasoning comes whole
    reasoning = get_type_hints(*members(REQUEST["reasoning"])).keys() - summaries
    assert reasoning == {"effort", "context", "mode", "experimental"}


def test_every_tool_is_offered_left_out_or_refused():
    async def scenario(turns):
        for tool in examples(REQUEST["tools"]):
            response = await turns.post(tools=[tool])
            if tool["type"] in SEEING_TOOLS:
                assert "only OpenAI's models know" in refusal(response)["message"]
            else:
                assert response.is_success, response.text
                assert len(names(turns.chats[-1])) == (tool["type"] not in HOSTED_TOOLS), tool

    in_turns(scenario)


def test_every_tool_choice_is_honoured_unless_its_tool_cannot_run():
    async def scenario(turns):
        for choice in examples(REQUEST["tool_choice"]):
            choice |= {"tools": [{"type": "shell"}], "mode": "required", "name": "weather"}
            response = await turns.post(tools=TOOLS, tool_choice=choice)
            if choice["type"] in HOSTED_TOOLS | SEEING_TOOLS:
                assert refusal(response)["param"] == "tool_choice"
            else:
                assert (response.status_code, turns.chats[-1].tools.choice) == (200, "required"), choice

    in_turns(scenario)


def test_every_item_reaches_the_model_or_is_left_out_or_refused():
    async def scenario(turns):
        for item in examples(REQUEST["input"]):
            response = await turns.post(input=[*HI, item])
            if item["type"] in REFUSED_ITEMS:
                assert "is not supported" in refusal(response)["message"]
            elif item["type"] == "item_reference":
                refusal(response, 404)
            else:
                assert response.is_success, response.text
                assert (MARK in str(turns.chats[-1])) == (item["type"] not in UNSEEN_ITEMS), item

    in_turns(scenario)


def test_every_part_is_text_or_a_note_in_a_result_or_refused_in_a_message():
    async def scenario(turns):
        seen = set()
        for member in members(REQUEST["input"]):
            item, hints = example(member), get_type_hints(member)
            key = (
                "output" if item["type"] in ("function_call_output", "custom_tool_call_output") else "content"
            )
            for part in examples(hints.get(key)):
                seen.add(part["type"])
                response = await turns.post(input=[item | {key: [part]}])
                if part["type"] in MEDIA and key == "content":
                    assert refusal(response)["param"] == "input[0].content[0]"
                else:
                    assert response.is_success, response.text
                    [message] = turns.chats[-1].messages
                    text = message["content"] or message["reasoning_content"]
                    assert "was left out" in text if part["type"] in MEDIA else text == MARK
        assert seen >= MEDIA | {"input_text", "output_text", "refusal", "reasoning_text"}

    in_turns(scenario)
