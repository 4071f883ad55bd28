"""From a chat to its prompt, its grammar and its parsed output, with the output's tokens forced."""

import functools
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import TOOL_CALL_PARSERS, Config
from minisgl.core import RequestError, SamplingParams
from minisgl.core.completion import Completion
from minisgl.core.messages import Accepted, Chat, Submission, TokenOutput
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from minisgl.text.grammars.schemas import MAX_CONSTRAINT_BYTES, MAX_SCHEMA_DEPTH, MAX_TOOLS
from tests.checkpoints import EOS, byte_tokenizer
from tests.text.formats.families import FAMILIES

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x"]}}, "required": ["a"]}
TOOLS = [Tool("f", "Finds", SCHEMA), Tool("fg")]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
F = ("f", '{"a": "x"}')
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
THINKS = "{# <think> #}{{ messages[-1].content }}{{ ending }}"
each_kind_of_marker = pytest.mark.parametrize("markers", ["text", "added", "special"])


@functools.cache
def tokenizer_with(markers):
    tokenizer = byte_tokenizer()
    if markers != "text":
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    return tokenizer, LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=EOS)


class Exchange:
    def __init__(self, folder, chat, markers="text", params=None, **flags):
        config = Config(str(folder), **flags)
        self.tokenizer, self.vocabulary = tokenizer_with(markers)
        encoder = Encoder(self.tokenizer, config, open_checkpoint(config))
        [self.request] = encoder.encode(Submission(chat, SamplingParams(**params or {}), ids=[0]))
        self.prompt = self.tokenizer.decode(self.request.prompt)

    def allows(self, text):
        matcher = LLMatcher(self.vocabulary, self.request.grammar.source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*self.tokenizer.encode(text), EOS]
        )

    def read(self, text):
        assert not self.request.grammar or self.allows(text)
        events = [TokenOutput(0, [token], None, 0) for token in self.tokenizer.encode(text)]
        admitted = Accepted(0, 1, self.request.params, self.request.parser_settings)
        (_, *outputs), _ = Detokenizer(self.tokenizer).convert(
            [admitted, *events, TokenOutput(0, [EOS], "stop", 0)]
        )
        said = Completion()
        for output in outputs:
            said.add(output)
        return said.reasoning, said.text, [(call.name, call.arguments) for call in said.tool_calls]


@pytest.fixture
def exchange(tiny_llama):
    return functools.partial(Exchange, tiny_llama)


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("one", "two")]
    return [HI, {"role": "assistant", "content": None, "tool_calls": [call]}, *results]


def test_a_template_gets_the_tools_and_arguments_as_a_mapping(exchange):
    template = (
        "{{ tools[0].function.name }}"
        "{% for message in messages if message.tool_calls %}"
        " [{{ message.content }}] {{ message.tool_calls[0].function.arguments.a }}{% endfor %}"
    )
    chat = Chat(history('{"a": "x"}'), tools=ToolOffer(TOOLS))
    assert exchange(chat, chat_template=template).prompt == "f [] x"
    with pytest.raises(RequestError, match=r"messages\[1\].tool_calls"):
        exchange(Chat(history('["x"]')))


@pytest.mark.parametrize("written", ['{"', '{"a": "so f', """{"a": 'x'}""", '{"a": NaN}'])
def test_a_call_that_was_cut_off_or_miswritten_can_be_sent_back(exchange, written):
    offer = ToolOffer(TOOLS)
    template = "{{ tools[0].function.name }} {{ messages[-3].tool_calls[0].function.arguments | tojson }}"
    prompt = exchange(Chat(history(written), tools=offer), chat_template=template).prompt
    assert json.loads(prompt.removeprefix("f ")) == {"INVALID_JSON": written}


def test_a_template_that_ignores_tools_gets_them_as_text(exchange):
    prompt = exchange(Chat(history('{"a": "x"}'), tools=ToolOffer(TOOLS))).prompt
    assert prompt.startswith("<s>[system]")
    assert json.dumps(SCHEMA) in prompt
    results = "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    assert prompt.endswith(f"[user]Hi\n[assistant]{CALL}\n[user]{results}\n[assistant]")


def test_tools_as_text_suit_a_template_that_wants_user_and_assistant_in_turn(exchange):
    template = (
        "{% for message in messages %}"
        "{{ raise_exception('Alternate') if message.role != loop.cycle('user', 'assistant') }}"
        "[{{ message.role }}]{{ message.content }}{% endfor %}"
    )
    chat = Chat([*history('{"a": "x"}'), HI | {"content": "Well?"}], tools=ToolOffer(TOOLS))
    prompt = exchange(chat, chat_template=template).prompt
    assert prompt.startswith("[user]You can call")
    results = "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    assert prompt.endswith(f"</tool_call>\n\nHi[assistant]{CALL}[user]{results}\nWell?")


@pytest.mark.parametrize(("most", "shown"), [(1, "Hi|So f|F|fg|FG|Hi|"), (2, "Hi|So ffg|FG|F|Hi|")])
def test_parallel_calls_go_back_one_by_one_where_the_template_takes_no_more(exchange, most, shown):
    template = (
        "{{ tools[0].function.name }}:{% for message in messages %}{{ message.content }}"
        "{% for call in message.tool_calls %}{{ call.function.name }}"
        f"{{{{ raise_exception('Too many') if loop.index > {most} }}}}"
        "{% endfor %}|{% endfor %}"
    )
    calls = [{"id": name, "function": {"name": name}} for name in ("f", "fg")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("fg", "f")]
    messages = [HI, {"role": "assistant", "content": "So ", "tool_calls": calls}, *results, HI]
    assert exchange(Chat(messages, tools=ToolOffer(TOOLS)), chat_template=template).prompt == f"f:{shown}"


@pytest.mark.parametrize(
    ("sign", "parser"),
    [
        ("<tool_call>", "hermes"),
        ("<tool_call><function=f><parameter=a>", "qwen3_coder"),
        ("<tool_call><arg_key>", "glm47"),
        ("<minimax:tool_call>", "minimax-m2"),
        ("[TOOL_CALLS]", "mistral"),
        ("Environment: ipython", "llama3_json"),
    ],
)
def test_the_template_names_the_parser(exchange, sign, parser):
    chat = Chat([HI], tools=ToolOffer(TOOLS))
    assert exchange(chat, chat_template="{{ tools }}" + sign).request.parser_settings.tool_parser == parser


@each_kind_of_marker
def test_a_call_is_one_only_where_it_may_be(exchange, markers):
    assert exchange(Chat([HI], tools=ToolOffer(TOOLS)), markers).read(CALL) == ("", "", [F])
    for offer, parser in [(None, "auto"), (ToolOffer(TOOLS, "none"), "auto"), (ToolOffer(TOOLS), "none")]:
        plain = exchange(
            Chat([HI], tools=offer), markers, {"skip_special_tokens": False}, tool_call_parser=parser
        )
        assert plain.read(CALL) == ("", CALL, [])


@each_kind_of_marker
@pytest.mark.parametrize(
    ("ending", "thought", "reasoning"),
    [
        (":<think>\n", "Hm {\n</think>\n\n", "Hm {"),
        (":<think>\n\n</think>\n\n", "", ""),
        (":", "<think>Hm</think>", "Hm"),
        (":", "", ""),
    ],
)
def test_the_prompt_sets_the_first_state_and_the_grammar_starts_after_it(
    exchange, markers, ending, thought, reasoning
):
    chat = Chat([{"role": "user", "content": "What is <think>?"}], {"ending": ending})
    assert exchange(chat, markers, chat_template=THINKS).read(thought + "Yes") == (reasoning, "Yes", [])
    held = exchange(chat, markers, {"json_schema": SCHEMA}, chat_template=THINKS)
    assert held.read(thought + '{"a": "x"}') == (reasoning, '{"a": "x"}', [])
    assert not held.allows(thought + "Yes")
    assert held.allows('{"a": "x"}') == (ending != ":<think>\n")
    assert held.request.params.json_schema is None


@each_kind_of_marker
def test_append_think_separates_nothing(exchange, markers):
    chat = Chat([HI], {"ending": "<think>\n"})
    appended = exchange(chat, markers, chat_template=THINKS, reasoning_parser="minimax-append-think")
    assert appended.read("Hm</think>Yes") == ("", "<think>Hm</think>Yes", [])


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("parser", ["none", *(name for name in TOOL_CALL_PARSERS if name not in FAMILIES)])
def test_forced_calls_work_with_any_parser(exchange, parser, markers):
    if parser == "mistral" and markers == "special":
        one = '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "x"}'
        two = one + "[TOOL_CALLS]fg[ARGS]{}"
    elif parser == "mistral":
        one = '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x"}}]'
        two = one[:-1] + ', {"name": "fg", "arguments": {}}]'
    elif parser.startswith("llama3"):
        one = '{"name": "f", "parameters": {"a": "x"}}'
        two = one + '; {"name": "fg", "parameters": {}}'
    else:
        one = CALL.replace("tool_call", "minimax:tool_call" if parser == "minimax-m2" else "tool_call")
        two = one + "\n" + one.replace('"f"', '"fg"').replace('"a": "x"', "")

    def forced(**options):
        return exchange(
            Chat([HI], tools=ToolOffer(TOOLS, "required", **options)), markers, tool_call_parser=parser
        )

    assert forced().read(two) == ("", "", [F, ("fg", "{}")])
    assert not any(map(forced().allows, ["", "Hi", one.replace('"x"', '"y"')]))
    assert [forced(parallel=False).allows(text) for text in (one, two)] == [True, False]
    assert [forced(only=name).allows(one) for name in ("f", "fg")] == [True, False]


@each_kind_of_marker
def test_tools_and_a_schema_allow_a_call_or_the_answer(exchange, markers):
    both = exchange(Chat([HI], tools=ToolOffer(TOOLS)), markers, {"json_schema": SCHEMA})
    assert both.read(CALL) == ("", "", [F])
    assert both.read('{"a": "x"}') == ("", '{"a": "x"}', [])
    assert not both.allows("Hi")


@each_kind_of_marker
def test_a_strict_tool_leaves_the_text_free(exchange, markers):
    strict = exchange(Chat([HI], tools=ToolOffer([Tool("f", "", SCHEMA, strict=True)])), markers)
    assert [strict.read(text)[1:] for text in ("a < b", CALL, "So: " + CALL)] == [
        ("a < b", []),
        ("", [F]),
        ("So:", [F]),
    ]
    assert not strict.allows(CALL.replace('"x"', '"y"'))


def test_keywords_that_demand_nothing_do_not_refuse_a_schema(exchange):
    record = {"type": "object", "propertyNames": {"type": "string"}, "properties": None, "required": None}
    schema = {"properties": {"a": record, "b": {"const": None}}, "required": ["a", "b"]}
    answers = ['{"a": {"k": 1}, "b": null}', '{"a": 1, "b": null}', '{"a": {}, "b": 1}']
    assert list(map(exchange("Hi", params={"json_schema": schema}).allows, answers)) == [True, False, False]
    forced = exchange(Chat([HI], tools=ToolOffer([Tool("f", "", schema)], "required")))
    assert forced.read(CALL.replace(F[1], answers[0])) == ("", "", [("f", answers[0])])
    assert record["properties"] is None  # the caller's own schema


def test_a_regex_and_a_choice_may_hold_any_character(exchange):
    odd = ["", 'a/"b"\n\\', "猫🦊\x7f"]
    assert [exchange("Hi", params={"choice": odd}).allows(text) for text in [*odd, "a"]] == [1, 1, 1, 0]
    assert exchange("Hi", params={"regex": "^a/\\d\n猫$"}).allows("a/1\n猫")
    assert exchange("Hi", params={"regex": ""}).allows("")


DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(MAX_SCHEMA_DEPTH), {})


@pytest.mark.parametrize(
    ("params", "offer", "field"),
    [
        ({"json_schema": DEEP}, None, "json_schema"),
        ({"json_schema": {"title": "x" * MAX_CONSTRAINT_BYTES}}, None, "json_schema"),
        ({"json_schema": {"const": object()}}, None, "json_schema"),
        ({"json_schema": "{}"}, None, "json_schema"),
        ({"regex": 5}, None, "regex"),
        ({"regex": "a\\"}, None, "regex"),
        ({"choice": []}, None, "choice"),
        ({"choice": "ab"}, None, "choice"),
        ({"regex": "a", "choice": ["a"]}, None, "choice"),
        ({}, ToolOffer([Tool(f"f{n}") for n in range(MAX_TOOLS + 1)]), "tools"),
        ({}, ToolOffer([Tool("f", "x" * 2**20)]), "tools"),
        ({}, ToolOffer([Tool("f"), Tool("f")]), "tools"),
        ({}, ToolOffer([Tool('a "b"')]), "tools"),
        ({}, ToolOffer([Tool("f", "", DEEP)]), "tools"),
        ({}, ToolOffer([Tool("f", "", {"type": "string"})]), "tools"),
        ({}, ToolOffer([Tool("f", "", {"properties": {"a": {"type": "colour"}}})]), "tools"),
        ({}, ToolOffer(TOOLS, "required", "h"), "tool_choice"),
    ],
)
def test_bad_constraints_and_tools_are_refused(exchange, params, offer, field):
    with pytest.raises(RequestError, match=field) as raised:
        exchange(Chat([HI], tools=offer), params=params)
    assert raised.value.param == field
