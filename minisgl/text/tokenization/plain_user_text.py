"""--plain-user-text: control tokens typed in user and tool messages are encoded as ordinary text.

A template returns one string, in which its own control tokens look like typed ones. So:

1. Before rendering, a random marker is inserted into each typed control token.
2. After rendering, the intact ones, which are the template's, are replaced by random names.
3. The markers are removed, and a tokenizer that knows control tokens only by those names encodes the text.
"""

import itertools
import re
import secrets
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from minisgl.core import StartupError
from minisgl.core.messages import Chat
from minisgl.text.formats import DSML, REASONING_FORMATS, TOOL_FORMATS


class PlainUserText:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, templates: str) -> None:
        """`templates` is the chat templates' source, used to tell control tokens from other added tokens."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise StartupError("--plain-user-text needs a tokenizer.json or a tekken.json")
        added = backend.get_added_tokens_decoder()
        controls = {index: token for index, token in added.items() if _is_control(token, templates)}
        self.marker = secrets.token_hex(6)  # letters and digits pass through any filter of a template
        self.names = {token.content: f"<{secrets.token_hex(8)}>" for token in controls.values()}
        pattern = _any_of(self.names) or "(?!)"
        self.control, self.control_start = re.compile(pattern), re.compile(f"(?={pattern})(?s:.)")
        self.normalizer = backend.normalizer if any(token.normalized for token in controls.values()) else None

        self.renamed = Tokenizer(backend.model)  # shared, not copied
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if (step := getattr(backend, stage)) is not None:
                setattr(self.renamed, stage, step)
        tokens = {
            index: AddedToken(self.names[one.content], lstrip=one.lstrip, rstrip=one.rstrip, normalized=False)
            if index in controls
            else one
            for index, one in added.items()
        }
        self.renamed.add_tokens(list(tokens.values()))
        self.true_ids = {self.renamed.token_to_id(one.content): [index] for index, one in tokens.items()}
        # Some vocabularies hold control tokens as words too, and could reach them from ordinary text.
        for index, token in controls.items():
            if backend.model.token_to_id(token.content) == index != tokenizer.unk_token_id:
                letters = itertools.chain.from_iterable(map(backend.model.tokenize, token.content))
                self.true_ids[index] = [letter.id for letter in letters]

    def mark(self, chat: Chat) -> Chat:
        """Put the marker inside each control token of the user and tool messages."""
        messages = [
            self._marked(one) if isinstance(one, dict) and one.get("role") in ("user", "tool") else one
            for one in chat.messages
        ]
        return replace(chat, messages=messages)

    def unmark(self, text: str) -> str:
        return text.replace(self.marker, "")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a rendered prompt, with its marked control tokens as ordinary text."""
        text = self.unmark(self.control.sub(lambda found: self.names[found[0]], text))
        encoding = self.renamed.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for token, is_from_post_processor in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            ids += [token] if is_from_post_processor else self.true_ids.get(token, [token])
        return ids

    def _marked(self, value: Any) -> Any:
        """Mark every string in a message, since templates also render names and ids."""
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if not isinstance(value, str):
            return value
        if self.control.search(value):
            return self.control_start.sub(lambda found: found[0] + self.marker, value)
        # Normalising can turn other characters into a control token. A marker anywhere prevents the match.
        if self.normalizer and self.control.search(self.normalizer.normalize_str(value)):
            middle = len(value) // 2
            return value[:middle] + self.marker + value[middle:]
        return value


def _is_control(token: AddedToken, templates: str) -> bool:
    """Whether an added token gives a prompt structure. Others are words, runs of spaces or HTML tags."""
    text = token.content
    if len(text.strip()) < 2:
        return False
    if token.special or re.fullmatch(r"<[|\uff5c].+>", text):  # some templates build these from a role's name
        return True
    is_for_tools = text == DSML or (
        not text.isalnum() and any(text in form.markers for form in TOOL_FORMATS.values())
    )
    is_for_reasoning = any(text in (form.open, form.close) for form in REASONING_FORMATS.values())
    return is_for_tools or is_for_reasoning or (text in templates and not text.strip().isalnum())


def _any_of(words: Collection[str]) -> str:
    """A regex for the longest of these words, nested as a trie: a flat list of thousands is too slow."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(sorted(filter(None, words)), lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}" if branches else ""
