"""A short chat template with the traits of Qwen3.5's, and with Qwen3.8's check of the reasoning effort.

Thoughts from before the last user turn are dropped, unless `preserve_thinking` is set.
"""

QWEN_TEMPLATE = """\
{% if enable_thinking is not false and reasoning_effort is defined %}
{{- raise_exception('Unknown effort') if reasoning_effort not in ['low', 'medium', 'xhigh'] -}}
({{ reasoning_effort }})
{%- endif %}
{% if tools %}[tools]{{ tools | map(attribute='function.name') | join(',') }}{% endif %}
{% for message in messages %}
{{- raise_exception('Late system message') if message.role == 'system' and not loop.first -}}
[{{ message.role }}]
{%- set is_current = 'user' not in messages[loop.index:] | map(attribute='role') %}
{% if message.role == 'assistant' and (is_current or preserve_thinking) %}
{{- '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' -}}
{% endif %}
{{- message.content -}}
{% for call in message.tool_calls %}<tool_call><function={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>
{%- endfor %}</function></tool_call>
{%- endfor %}
{% endfor %}
{% if add_generation_prompt %}
{{- '[assistant]<think>\\n' ~ ('\\n</think>\\n\\n' if enable_thinking is false else '') -}}
{% endif %}"""
