"""Harmony replies, with their tokens forced: how they are read, and what the grammars allow."""

import pytest
from msgspec.structs import replace

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.tools import Tool, ToolOffer
from minisgl.engine.thinking import Thought
from minisgl.text.encoder import Encoder
from tests.checkpoints import CHAT_TEMPLATE, EOS, byte_tokenizer
from tests.text.harmony.gpt_oss import ANALYSIS, COMMENTARY, FINAL, NEXT, THOUGHT, calling, shared_tokenizer

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["é"]}}, "required": ["a"]}
TOOLS = [Tool("f", "Finds", SCHEMA), Tool("f.g-h")]
ARGUMENTS = '{"a":"é"}'
F = [("f", ARGUMENTS)]
CALL, WRONG_CALL, OTHER_CALL = calling("f", ARGUMENTS), calling("f", '{"a":1}'), calling("f.g-h", "{}")
ANSWER = f"{FINAL}Yes<|return|>"
PREAMBLE = f"{COMMENTARY}Wait.{NEXT}"
HI = {"role": "user", "content": "Hi"}

CALL_HEADERS = [
    "<|channel|>commentary to=functions.f <|constrain|>json",
    "<|channel|>commentary to=functions.f<|constrain|>json",
    "<|channel|>commentary to=functions.f",
    "<|channel|>analysis to=functions.f code",
    " to=functions.f<|channel|>commentary json",
    " to=functions.f<|channel|>commentary <|constrain|>json",
]
REPLIES = [
    (f"{THOUGHT}{FINAL} A 🦊\n<|return|>", ("Hm.", " A 🦊\n", [])),
    (f"{THOUGHT}{PREAMBLE}{CALL}", ("Hm.", "Wait.", F)),
    (f"{THOUGHT}{THOUGHT}{PREAMBLE}{ANSWER}", ("Hm.\n\nHm.", "Wait.\n\nYes", [])),
    *((f"{header}<|message|>{ARGUMENTS}<|call|>", ("", "", F)) for header in CALL_HEADERS),
    (f"{CALL.removesuffix('<|call|>')}{NEXT}{OTHER_CALL}", ("", "", [*F, ("f.g-h", "{}")])),
    ("<|channel|>final <|constrain|>JSON<|message|>{}<|return|>", ("", "{}", [])),
    # Slips
    (f"<|channel|>commentary to=f<|channel|>commentary<|message|>\n{ARGUMENTS}<|return|>", ("", "", F)),
    (f"<|channel|>commentary to=functions.f {ARGUMENTS}<|call|>", ("", "", F)),
    (calling("f", "{a:'é',"), ("", "", F)),
    (calling("f", ""), ("", "", [("f", "{}")])),
    (calling("f", f"{ARGUMENTS}}}\n"), ("", "", F)),
    (calling("f", f"{ARGUMENTS} And so on."), ("", "And so on.", F)),
    (calling("f", "no object"), ("", "no object", [])),
    (calling("unknown", "{}"), ("", "{}", [])),
    ("<|channel|>analysis to=python code<|message|>1+1<|call|>", ("1+1", "", [])),
    (f"{ANALYSIS}Hm.{ANSWER}", ("Hm.", "Yes", [])),
    (f"{ANALYSIS}Hm.<|end|>Yes<|return|>", ("Hm.", "Yes", [])),
    ("<|channel|>final Yes<|return|>", ("", "Yes", [])),
    ("<|channel|>??<|message|>Y<|message|>e<|constrain|><s>s<|return|>", ("", "Yes", [])),
    ("to be sure<|return|>", ("", "to be sure", [])),
    # Cut off
    ("No header", ("", "No header", [])),
    (f"{ANALYSIS}Hm", ("Hm", "", [])),
    (THOUGHT + CALL.removesuffix('"}<|call|>'), ("Hm.", "", [("f", '{"a":"é')])),
]


@pytest.mark.parametrize(("said", "expected"), REPLIES)
def test_a_reply_is_read_alike_wherever_it_is_split(exchange, said, expected):
    asked = exchange(tools=ToolOffer(TOOLS), params={"skip_special_tokens": False})
    assert asked.request.grammar is None
    tokens = asked.tokenizer.encode(said)
    for cuts in (None, [], *([at] for at in range(1, len(tokens)))):
        assert asked.read(tokens, cuts) == expected


def test_a_reply_that_is_cut_off_in_a_header_shows_none_of_it(exchange):
    asked = exchange(tools=ToolOffer(TOOLS))
    thought = asked.tokenizer.encode(f"{ANALYSIS}Hm.")
    for header in ("<|channel|>final", *CALL_HEADERS):
        tokens = asked.tokenizer.encode(f"{NEXT}{header}<|message|>")
        for length in range(len(tokens) + 1):
            assert asked.read(thought + tokens[:length], []) == ("Hm.", "", [])


def test_a_header_without_end_becomes_text(exchange):
    assert exchange().read("<|channel|>final " + "so " * 100) == ("", "so " * 100, [])


def test_a_control_token_that_is_spelled_out_is_text(exchange):
    asked = exchange()
    tokens = [*asked.tokenizer.encode(FINAL), *b"Write <|end|> last", EOS]
    assert asked.read(tokens) == ("", "Write <|end|> last", [])


def test_reasoning_and_arguments_stream_a_token_at_a_time(exchange):
    reply = exchange().completion(THOUGHT + ANSWER)
    assert (reply.reasoning_pieces, [*filter(None, reply.pieces)]) == ([*"Hm."], [*"Yes"])


def test_only_the_first_call_counts_without_parallel_calls(exchange):
    said = CALL.removesuffix("<|call|>") + NEXT + OTHER_CALL
    assert exchange(tools=ToolOffer(TOOLS, parallel=False)).read(said) == ("", "", F)


@pytest.mark.parametrize(
    ("stop", "expected", "matched"),
    [
        (["final", "assistant", "<|end|>", ".Y", "s!"], ("Hm.", "Yes", []), False),
        (["es"], ("Hm.", "Y", []), True),
        (["m"], ("H", "", []), True),
    ],
)
def test_stop_strings_match_within_a_body(exchange, stop, expected, matched):
    asked = exchange(params={"stop": stop})
    assert asked.read(THOUGHT + ANSWER) == asked.read(THOUGHT + ANSWER, []) == expected
    assert (asked.completion(THOUGHT + ANSWER).matched_stop in stop) == matched


def test_a_stop_token_is_not_shown_even_where_stop_strings_are(exchange):
    assert exchange(params={"include_stop_str_in_output": True}).read(ANSWER) == ("", "Yes", [])


def test_a_reply_ends_at_return_and_call_whatever_the_checkpoint_says(tiny_llama):
    config, tokenizer = Config(str(tiny_llama)), shared_tokenizer()
    checkpoint = replace(open_checkpoint(config), eos_ids=frozenset(tokenizer.encode("<|end|>")))
    assert Encoder(tokenizer, config, checkpoint).eos_ids == {EOS, *tokenizer.encode("<|return|><|call|>")}


def test_the_format_is_found_or_named(exchange, tiny_llama):
    other = {"chat_template": CHAT_TEMPLATE}
    assert exchange(flags=other).read(ANSWER + "</s>")[1] == "finalYes"
    assert exchange(flags=other | {"reasoning_parser": "gpt-oss"}).read(ANSWER)[1] == "Yes"
    unparsed = exchange(
        tools=ToolOffer(TOOLS), flags={"reasoning_parser": "none", "tool_call_parser": "none"}
    )
    assert unparsed.read(THOUGHT + CALL) == ("", f"Hm.\n\n{ARGUMENTS}", [])
    with pytest.raises(StartupError, match="--tool-call-parser hermes can't read"):
        exchange(flags={"tool_call_parser": "hermes"})
    config = Config(str(tiny_llama), tool_call_parser="gpt-oss")
    with pytest.raises(StartupError, match=r"lacks: <\|start\|>"):
        Encoder(byte_tokenizer(), config, open_checkpoint(config))


STRICT = [replace(TOOLS[0], strict=True), TOOLS[1]]
NO = f"{FINAL}No<|return|>"
ENDINGS = (ANSWER, NO, CALL, WRONG_CALL, OTHER_CALL, PREAMBLE + CALL)


@pytest.mark.parametrize(
    ("offer", "params", "allowed"),
    [
        (ToolOffer(TOOLS, "none"), {}, {ANSWER, NO}),
        (ToolOffer(TOOLS, "required"), {}, {CALL, OTHER_CALL}),
        (ToolOffer(TOOLS, "required", "f"), {"choice": ["Yes"]}, {CALL}),
        (ToolOffer(STRICT), {}, {*ENDINGS} - {WRONG_CALL}),
        (ToolOffer(TOOLS), {"choice": ["Yes"]}, {ANSWER, CALL, OTHER_CALL}),
        (ToolOffer(TOOLS), {"thinking_token_budget": 9}, {*ENDINGS}),
        (None, {"regex": "Y.s"}, {ANSWER}),
    ],
)
def test_a_grammar_starts_after_one_thought_or_none(exchange, offer, params, allowed):
    asked = exchange(tools=offer, params=params)
    for thought in ("", THOUGHT):
        assert {ending for ending in ENDINGS if asked.allows(thought + ending)} == allowed
    assert not any(asked.allows(said) for said in (THOUGHT + ANALYSIS, f"{ANALYSIS}Hm.<|return|>", "Yes"))


def test_without_reasoning_the_model_may_call_but_not_think(exchange):
    asked = exchange(tools=ToolOffer(TOOLS), template_kwargs={"enable_thinking": False})
    assert all(map(asked.allows, ENDINGS)) and not asked.allows(ANALYSIS)


def test_an_enforced_call_may_have_any_usual_header(exchange):
    asked = exchange(tools=ToolOffer(TOOLS, "required"))
    assert all(asked.allows(f"{header}<|message|>{ARGUMENTS}<|call|>") for header in CALL_HEADERS)


def test_a_schema_holds_in_the_final_channel(exchange):
    asked = exchange(params={"json_schema": SCHEMA})
    said = f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{ARGUMENTS}<|return|>"
    assert asked.allows(said) and asked.read(said) == ("Hm.", ARGUMENTS, [])
    assert not asked.allows(f"{THOUGHT}{FINAL}{{}}")


@pytest.mark.parametrize(
    ("chat", "said", "expected"),
    [
        ({"messages": [HI, {"role": "assistant", "content": "So: "}]}, "Yes<|return|>", ("", "Yes", [])),
        ({"messages": [HI, {"role": "assistant", "reasoning": "H"}]}, f"m.{NEXT}{ANSWER}", ("m.", "Yes", [])),
        ({"messages": [HI, {"role": "assistant", "content": ""}]}, THOUGHT + ANSWER, ("Hm.", "Yes", [])),
        ({"template_kwargs": {"enable_thinking": False}}, "Yes<|return|>", ("", "Yes", [])),
        ({"template_kwargs": {"enable_thinking": False}, "tools": ToolOffer(TOOLS)}, CALL, ("", "", F)),
        ({"add_generation_prompt": False}, f"<|start|>assistant{ANSWER}", ("", "Yes", [])),
    ],
)
def test_the_parser_and_the_grammar_go_on_where_the_prompt_ends(exchange, chat, said, expected):
    asked = exchange(**chat, continue_final_message="messages" in chat, params={"choice": ["Yes"]})
    assert asked.allows(said) and asked.read(said) == expected


@pytest.mark.parametrize(
    ("prompt", "opening"),
    [
        ([HI], ANALYSIS),
        ("<|start|>user<|message|>Hi<|end|>", f"<|start|>assistant{ANALYSIS}"),
        (f"<|start|>assistant{ANALYSIS}So", ""),
    ],
)
def test_a_budget_counts_the_analysis_and_then_forces_its_end(exchange, prompt, opening):
    asked = exchange(prompt, params={"thinking_token_budget": 3})
    thought = Thought(asked.request.thinking_budget, asked.vocabulary)
    for token in asked.tokenizer.encode(f"{opening}Hm."):
        assert thought.forced_token is None and not thought.has_ended
        thought.append(token)
    assert [thought.forced_token] == asked.tokenizer.encode("<|end|>")


def test_a_budget_leaves_an_answer_alone(exchange):
    params = {"thinking_token_budget": 0}
    asked = exchange(params=params)
    thought = Thought(asked.request.thinking_budget, asked.vocabulary)
    for token in asked.tokenizer.encode("<|channel|>f"):
        thought.append(token)
    assert thought.has_ended
    answering = exchange(params=params, template_kwargs={"enable_thinking": False}).request
    assert answering.thinking_budget is answering.grammar is None
