"""Applies the flags that shape every request: --seed, a limit on output, and the template's defaults."""

import dataclasses
import random
from collections.abc import Set

from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import SamplingParams, StartupError
from minisgl.core.messages import Chat, Submission

THINKING_SWITCHES = ("enable_thinking", "thinking")  # two names for one setting


def params_under_flags(submission: Submission, config: Config) -> SamplingParams:
    params = submission.params
    if config.seed is not None and params.seed in (None, -1):
        # Ids count up in order of arrival, so the seed doesn't depend on which tokenizer gets the request.
        seed = random.Random(f"{config.seed} {submission.ids[0]}").getrandbits(64)
        params = dataclasses.replace(params, seed=seed)
    most = (config.override_generation_config or {}).get("max_new_tokens")
    if most and (params.max_tokens is None or params.max_tokens > most):
        params = dataclasses.replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))
    return params


def check_default_kwargs(config: Config, reserved: Set[str]) -> None:
    """Refuse at start-up any --default-chat-template-kwargs that would fail every chat request."""
    if refused := sorted(reserved & (config.default_chat_template_kwargs or {}).keys()):
        raise StartupError(f"--default-chat-template-kwargs may not set {refused[0]}")


def with_default_kwargs(chat: Chat, config: Config) -> Chat:
    """Add the server's template variables, and give a switch called `thinking` its other name too."""
    given = {key: value for key, value in chat.template_kwargs.items() if value is not None}
    defaults = config.default_chat_template_kwargs or {}
    if given.keys() & THINKING_SWITCHES:
        defaults = {key: value for key, value in defaults.items() if key not in THINKING_SWITCHES}
    variables = defaults | given
    if isinstance(variables.get("thinking"), bool):  # it wins, since protocols set only the other name
        variables["enable_thinking"] = variables["thinking"]
    return replace(chat, template_kwargs=variables)
