"""Each family's tokens, a small template with the published one's habits, and a reply with two calls."""

import functools
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import SamplingParams
from minisgl.core.completion import Completion
from minisgl.core.messages import Accepted, Chat, Submission, TokenOutput
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from tests.checkpoints import EOS, byte_tokenizer

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x"]}}, "required": ["a"]}
TOOLS = [Tool("f", "Finds", SCHEMA), Tool("fg")]
Q = '<|"|>'


@dataclass(frozen=True)
class Family:
    tokens: tuple
    template: str | None
    opening: str  # of a block of calls
    first: str  # f with a = "x"
    second: str  # what adds fg with nothing
    closing: str
    thought: str = "Hm</think>"  # after the prompt, with thinking on
    reasoning_parser: str = "qwen3"

    @property
    def one(self):
        return self.opening + self.first + self.closing

    @property
    def two(self):
        return self.opening + self.first + self.second + self.closing


# It puts a reply's text behind the results, and a reply to results continues the turn.
_GEMMA = """\
{%- macro value(it) -%}
{% if it is string %}<|"|>{{ it }}<|"|>{% elif it is mapping %}{{ '{' }}
{%- for key, one in it | dictsort %}{{ key }}:{{ value(one) }}{{ ',' if not loop.last }}{% endfor %}}
{%- else %}{{ it | tojson }}{% endif %}
{%- endmacro -%}
{{ '[think]' if enable_thinking }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- for m in messages %}
{%- if m.role == 'assistant' %}
{%- if m.reasoning_content %}<|channel>thought{{ '\n' ~ m.reasoning_content ~ '\n' }}<channel|>{% endif %}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}
{{- '<tool_call|>' }}{% endfor %}
{%- for call in m.tool_calls %}{% for result in messages if result.tool_call_id == call.id -%}
<|tool_response>{{ call.function.name }}={{ result.content }}{% endfor %}{% endfor %}
{{- m.content ~ '[end]' if m.content }}
{%- elif m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{{ '[model]' if m.role == 'user' }}{% endif %}
{%- endfor %}"""

# They show no tools, and take arguments only as text.
_DEEPSEEK = """\
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'user' %}[user]{{ m.content }}[model]
{{- '<think>' if thinking and loop.last else '</think>' }}
{%- elif m.role == 'tool' %}[result]{{ m.content }}
{%- elif m.tool_calls %}{{ '<｜tool▁sep｜>FENCE' + m.tool_calls[0].function.arguments }}
{%- elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}</s>{% endif %}
{%- endfor %}"""

# It shows ids and no names, and thinks unless `thinking` is false.
_KIMI = """\
{%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- for m in messages %}[{{ m.role }}]<|im_middle|>
{%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.tool_call_id ~ '=' if m.role == 'tool' }}{{ m.content }}
{%- for call in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>
{{- call.id }}<|tool_call_argument_begin|>{% set given = call.function.arguments %}
{{- given if given is string else given | tojson }}<|tool_call_end|>
{{- '<|tool_calls_section_end|>' if loop.last }}{% endfor %}
{%- endfor %}[assistant]<|im_middle|><think>{{ '</think>' if thinking is false }}"""

_GLM = """\
{%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
{%- for key, one in call.function.arguments | items %}<arg_key>{{ key }}</arg_key><arg_value>{{ one }}
{{- '</arg_value>' }}{% endfor %}</tool_call>{% endfor %}
{%- endfor %}[assistant]<think>{{ '</think>' if enable_thinking is false }}"""

_THINK = ("<think>", "</think>")
_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_SECTION = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
_ID, _ARGUMENTS, _DONE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

FAMILIES = {
    "gemma4": Family(
        ("<|tool_call>", "<tool_call|>", Q, "<|channel>", "<channel|>", "<|tool_response>"),
        _GEMMA,
        "<|tool_call>",
        f"call:f{{a:{Q}x{Q}}}",
        "<tool_call|><|tool_call>call:fg{}",
        "<tool_call|>",
        "<|channel>thought\nHm\n<channel|>",
        "gemma4",
    ),
    "deepseek_v3": Family(
        (*_CALLS, _BEGIN, _SEP, _END, *_THINK),
        _DEEPSEEK.replace("FENCE", "```json"),
        _CALLS[0],
        f'{_BEGIN}function{_SEP}f\n```json\n{{"a": "x"}}\n```{_END}',
        f"\n{_BEGIN}function{_SEP}fg\n```json\n{{}}\n```{_END}",
        _CALLS[1],
    ),
    "deepseek_v31": Family(
        (*_CALLS, _BEGIN, _SEP, _END, *_THINK),
        _DEEPSEEK.replace("FENCE", ""),
        _CALLS[0],
        f'{_BEGIN}f{_SEP}{{"a": "x"}}{_END}',
        f"{_BEGIN}fg{_SEP}{{}}{_END}",
        _CALLS[1],
    ),
    "deepseek_v32": Family(
        ("｜DSML｜", *_THINK),
        None,
        "\n\n<｜DSML｜function_calls>\n",
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n",
        '<｜DSML｜invoke name="fg">\n\n</｜DSML｜invoke>\n',
        "</｜DSML｜function_calls>",
        reasoning_parser="deepseek_v3",
    ),
    "kimi_k2": Family(
        (*_SECTION, _ID, _ARGUMENTS, _DONE, *_THINK),
        _KIMI,
        _SECTION[0],
        f'{_ID}functions.f:0{_ARGUMENTS}{{"a": "x"}}{_DONE}',
        f"{_ID}functions.fg:1{_ARGUMENTS}{{}}{_DONE}",
        _SECTION[1],
        reasoning_parser="kimi_k2",
    ),
}
GLM = Family(
    ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK),
    _GLM,
    "<tool_call>",
    "f<arg_key>a</arg_key><arg_value>x</arg_value>",
    "</tool_call><tool_call>fg",
    "</tool_call>",
)


def tokenizer_of(family, markers="special"):
    tokenizer = byte_tokenizer()
    if markers != "text":
        tokenizer.add_tokens(list(family.tokens), special_tokens=markers == "special")
    tokenizer.chat_template = family.template
    return tokenizer


class Model:
    """The text side of a server, with the model's words forced."""

    def __init__(self, folder, family, markers="special", **flags):
        config = Config(str(folder), **flags)
        self.tokenizer = tokenizer_of(family, markers)
        self.encoder = Encoder(self.tokenizer, config, open_checkpoint(config))
        self.encoder.context = 2**16
        self.vocabulary = LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), eos_token=EOS)

    def ask(self, messages=(HI,), tools=TOOLS, choice="auto", kwargs=None, params=None, **offer):
        chat = Chat(list(messages), kwargs or {}, tools=ToolOffer(tools, choice, **offer) if tools else None)
        [request] = self.encoder.encode(Submission(chat, SamplingParams(**params or {}), ids=[0]))
        return Turn(self, request)


cached_model = functools.cache(Model)


class Turn:
    def __init__(self, model, request):
        self.tokenizer, self.vocabulary, self.request = model.tokenizer, model.vocabulary, request
        self.prompt = self.tokenizer.decode(request.prompt)

    @functools.cached_property
    def matcher(self):
        matcher = LLMatcher(self.vocabulary, self.request.grammar.source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*self.tokenizer.encode(text), EOS]
        )

    def complete(self, text):
        assert not self.request.grammar or self.allows(text)
        events = [TokenOutput(0, [token], None, 0) for token in self.tokenizer.encode(text)]
        admitted = Accepted(0, 1, self.request.params, self.request.parser_settings)
        last = TokenOutput(0, [EOS], "stop", 0)
        (_, *outputs), _ = Detokenizer(self.tokenizer).convert([admitted, *events, last])
        said = Completion()
        for output in outputs:
            said.add(output)
        return said

    def read(self, text):
        said = self.complete(text)
        return said.reasoning, said.text, [(call.name, call.arguments) for call in said.tool_calls]


def sent_back(said):
    """A reply as a client returns it, followed by a result for each call."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in said.tool_calls
    ]
    reply = {"role": "assistant", "content": said.text, "reasoning_content": said.reasoning}
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"of {call.name}."} for call in said.tool_calls
    ]
    return [reply | {"tool_calls": calls}, *results]
