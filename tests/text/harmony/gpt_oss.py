"""A tokenizer and a chat template that behave like gpt-oss's, faults included, and a reply's parts."""

import functools

from minisgl.text.harmony.syntax import CONTROL_TOKENS
from tests.checkpoints import byte_tokenizer

TEMPLATE = """
{%- macro typed(schema) -%}
  {%- if schema.type == "string" and schema.enum %}{{ schema.enum | map("tojson") | join(" | ") }}
  {%- elif schema.type == "array" %}{{ typed(schema["items"] or {}) }}[]
  {%- elif schema.type == "object" and schema.properties -%}
    { {%- for name, one in schema.properties.items() %}{{ name }}: {{ typed(one) }};{% endfor -%} }
  {%- elif schema.type is string %}{{ schema.type }}
  {%- else %}{{ (schema.type or ["any"]) | join(" | ") }}{% endif -%}
{%- endmacro -%}
{%- macro says(header, body, end="<|end|>") -%}
  <|start|>{{ header }}<|message|>{{ body }}{{ end }}
{%- endmacro -%}

{{ says("system", "Reasoning: " + reasoning_effort | default("medium")) }}
{%- set instructions = messages[0].content if messages[0].role in ("system", "developer") else "" -%}
{%- if instructions or tools -%}
  <|start|>developer<|message|>{{ instructions }}
  {%- for tool in (tools or []) | map(attribute="function") -%}
    {{ "\\n// " + tool.description + "\\n" + tool.name }}(
    {%- for name, one in tool.parameters.properties.items() -%}
      {{ "\\n// " + one.description if one.description }}{{ "\\n" + name }}
      {{- "?" if name not in tool.parameters.required }}: {{ typed(one) }}
      {%- if "default" in one %}{{ " = " + (one.default if one.enum or one.oneOf else one.default | tojson) }}
      {%- endif -%}
    {%- endfor %})
  {%- endfor %}<|end|>
{%- endif -%}

{%- set state = namespace(callee=none) -%}
{%- for message in messages -%}
  {%- if message.role == "user" %}{{ says("user", message.content) }}
  {%- elif message.role == "tool" -%}
    {{ raise_exception("A result without a call") if not state.callee -}}
    {{ says(state.callee + " to=assistant<|channel|>commentary", message.content | tojson) }}
  {%- elif message.role != "assistant" -%}
  {%- elif "<|channel|>final<|message|>" in message.content ~ message.thinking -%}
    {{ raise_exception("A header in a message") }}
  {%- elif "tool_calls" in message -%}
    {{ raise_exception("Content or thinking, not both") if message.content and message.thinking -}}
    {% set later = messages[loop.index:] | selectattr("role", "eq", "assistant") | list -%}
    {% if (message.content or message.thinking) and not later | rejectattr("tool_calls") | list -%}
      {{ says("assistant<|channel|>analysis", message.content or message.thinking) }}
    {%- endif -%}
    {% set call = message.tool_calls[0].function %}{% set state.callee = "functions." + call.name -%}
    {% set header = "assistant to=" + state.callee + "<|channel|>commentary json" -%}
    {{ says(header, call.arguments | tojson, "<|call|>") }}
  {%- else -%}
    {% set state.callee = none -%}
    {% set is_last = loop.last and not add_generation_prompt -%}
    {{ says("assistant<|channel|>final", message.content, "<|return|>" if is_last else "<|end|>") }}
  {%- endif -%}
{%- endfor -%}
{{ "<|start|>assistant" if add_generation_prompt }}"""

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"


def calling(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"


def harmony_tokenizer(*words):
    """A token for each byte and each of `words`. Its EOS is neither of Harmony's."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(CONTROL_TOKENS), special_tokens=True)
    tokenizer.add_tokens(list(words))
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@functools.cache
def shared_tokenizer():
    return harmony_tokenizer()
