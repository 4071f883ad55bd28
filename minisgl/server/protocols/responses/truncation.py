"""Drops the oldest messages of a conversation until it fits the context: `truncation: "auto"`."""

import itertools
from typing import Any

from msgspec.structs import replace

from minisgl.core.errors import PromptTooLongError
from minisgl.core.messages import SYSTEM_ROLES, Chat, Submission
from minisgl.core.queries import Tokenize
from minisgl.server.engine_client.client import EngineClient


async def truncated(client: EngineClient, submission: Submission) -> Submission:
    """Return the submission without its oldest messages, dropping as few as will do.

    It aims to leave the output a quarter of the context, or `max_tokens` if that is less.
    """
    chat = submission.prompt
    assert isinstance(chat, Chat)
    await client.ready()
    context = client.max_seq_len
    limit = context - min(submission.params.max_tokens or context, context // 4)
    groups = _droppable_groups(chat.messages)

    def without(count: int) -> Submission:
        dropped = set(itertools.chain.from_iterable(groups[:count]))
        kept = [message for place, message in enumerate(chat.messages) if place not in dropped]
        return replace(submission, prompt=replace(chat, messages=kept))

    async def fits(count: int) -> bool:
        try:
            return len(await client.ask(Tokenize(without(count)))) <= limit
        except PromptTooLongError:
            return False

    if not groups or await fits(0):
        return submission
    too_few, enough = 0, len(groups)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if await fits(middle) else (middle, enough)
    return without(enough)


def _droppable_groups(messages: list[dict[str, Any]]) -> list[list[int]]:
    """Group the indices of the messages that must be dropped together, oldest first.

    Templates accept what is left after any number of groups. Up to the user's last message, a group is a
    whole turn. After it, as in an agent's long loop, it is one reply with the results of its calls. System
    messages, that last user message and the last reply always stay.
    """
    roles = [message["role"] for message in messages]
    question = max((place for place, role in enumerate(roles) if role == "user"), default=-1)
    last_reply = max((place for place, role in enumerate(roles) if role == "assistant"), default=-1)
    groups: list[list[int]] = []
    for place, role in enumerate(roles[: max(question, last_reply, 0)]):
        if role in SYSTEM_ROLES or place == question:
            continue
        if not groups or role == ("user" if place < question else "assistant"):
            groups.append([])
        groups[-1].append(place)
    return groups
