"""Fits a conversation's messages to the order of roles that a chat template accepts.

Many templates render only the first system message, move later ones to the top, or want user and assistant to
alternate. A message that the template can't take in its position is merged into the one before it. So
everything earlier keeps its tokens, and stays in the prefix cache.
"""

import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

from minisgl.core.messages import SYSTEM_ROLES

Message = dict[str, Any]
# The role before a message (None at the start), and its own.
Pair = tuple[str | None, str]

_EARLIER, _LATER = "made_up_earlier_text", "made_up_later_text"
_MARKS = re.compile(f"{_EARLIER}|{_LATER}")


class TurnOrder:
    def __init__(self, render: Callable[[list[Message]], str | None], roles: Collection[str]) -> None:
        """Probe the template for the pairs of consecutive roles that it drops, moves or refuses.

        `render` returns a conversation's prompt, or None for a refusal. `roles` says which of "system",
        "developer" and "tool" the template will be given.
        """

        def is_in_place(messages: list[Message]) -> bool:
            longer = [*messages, {"role": "assistant", "content": "So"}, {"role": "user", "content": "Hi"}]
            wanted = _MARKS.findall(str(messages))
            return all(_MARKS.findall(render(one) or "") == wanted for one in (messages, longer))

        instructing = [role for role in SYSTEM_ROLES if role in roles]
        pairs: list[Pair] = [*itertools.product([None, "user", "assistant", *roles], instructing)]
        pairs += [(before, "user") for before in ("user", "tool") if before in ("user", *roles)]
        self.misplaced = frozenset(
            pair
            for pair in pairs
            if not is_in_place(sample := _sample(*pair))
            and is_in_place(_arranged(sample, {pair, ("user", "user")}))
        )

    def arrange(self, messages: list[Message]) -> list[Message]:
        return _arranged(messages, self.misplaced)


def joined(contents: list[Any], separator: str = "\n\n") -> str | list[dict[str, Any]]:
    """Join the contents of messages. Only mistral-common gets lists of parts, and it separates them."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    lists = ([{"type": "text", "text": one}] if isinstance(one, str) else one for one in contents)
    return list(itertools.chain.from_iterable(lists))


def _arranged(messages: list[Message], misplaced: Collection[Pair]) -> list[Message]:
    turns: list[tuple[Message, list[Any]]] = []
    for message in messages:
        before = turns[-1][0]["role"] if turns else None
        role, content = message["role"], message["content"]
        if (before, role) not in misplaced:
            turns.append((message, [content]))
            continue
        if role in SYSTEM_ROLES and before not in SYSTEM_ROLES:
            content = joined(["<system>", content, "</system>"], "\n")
        # After a result it is no new user turn, at which templates drop the reasoning of earlier replies.
        if before in (None, "assistant"):
            turns.append(({"role": "user"}, []))
        turns[-1][1].append(content)
    return [message | {"content": joined(contents)} for message, contents in turns]


def _sample(before: str | None, role: str) -> list[Message]:
    """Build a short, otherwise ordinary conversation that has these two roles in a row."""
    user = {"role": "user", "content": "Hi"}
    earlier, later = {"role": before, "content": _EARLIER}, {"role": role, "content": _LATER}
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
    match before:
        case None:
            return [later, user]
        case "user":
            return [earlier, later]
        case "assistant":
            return [user, earlier, later, user]
        case "tool":
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            return [user, reply, earlier | {"tool_call_id": call["id"]}, later]
    return [earlier, later, user]
