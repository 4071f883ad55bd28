"""Turns a client's submission into scheduler requests: chat template, tokenization, limits and grammar."""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Collection, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from transformers import PreTrainedTokenizerBase

from minisgl.config import Config
from minisgl.core import RequestError, StartupError
from minisgl.core.errors import PromptTooLongError, one_line
from minisgl.core.images import PromptImage
from minisgl.core.messages import Chat, Request, Submission, Vocabulary
from minisgl.core.model_spec import Checkpoint
from minisgl.core.pooling import PoolingParams, require_task
from minisgl.text.grammars.schemas import check_offer
from minisgl.text.harmony.formats import HarmonyFormats
from minisgl.text.model_formats import ModelFormats
from minisgl.text.pooling_prompts import PoolingPrompts
from minisgl.text.server_defaults import check_default_kwargs, params_under_flags, with_default_kwargs
from minisgl.text.templates.chat_template import ChatTemplate
from minisgl.text.templates.render_limit import render_time_limit
from minisgl.text.templates.tekken_chat import TekkenChat
from minisgl.text.tokenization.plain_user_text import PlainUserText
from minisgl.text.tokenization.tekken import TekkenTokenizer

# Text this far beyond the context is refused unread. Shorter text is cheap to count exactly.
_MAX_CHARACTERS_PER_TOKEN = 32
_USUAL_CHARACTERS_PER_TOKEN = 4
_ALWAYS_TOKENIZED_CHARACTERS = 200_000
_PIECE_CHARACTERS = 2**15


class Tokenized(NamedTuple):
    text: str | list[int]  # the prompt as rendered, or as given
    ids: list[int]
    images: tuple[PromptImage, ...] = ()


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: Config, checkpoint: Checkpoint) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.template: ChatTemplate | TekkenChat
        if isinstance(tokenizer, TekkenTokenizer):
            self.template = TekkenChat(tokenizer, config.chat_template)
        else:
            self.template = ChatTemplate(tokenizer, config.chat_template, config.tool_call_parser)
            check_default_kwargs(config, self.template.reserved)
        self.harmony = HarmonyFormats.of(tokenizer, self.template, config)
        self.formats = self.harmony or ModelFormats(tokenizer, self.template, config)
        self.plain_text: PlainUserText | None = None
        if config.plain_user_text and isinstance(self.template, ChatTemplate):  # tekken does so by itself
            self.plain_text = PlainUserText(tokenizer, f"{self.template.source}{self.template.tool_source}")
        self.images = None
        if vision := checkpoint.spec.vision:
            from minisgl.text.prompt_images import PromptImages  # its imports take half a second

            if self.harmony or not isinstance(self.template, ChatTemplate):
                raise StartupError("images need a Jinja chat template; see --language-model-only")
            self.images = PromptImages(vision, self.template)
        self.pooling = pooling = checkpoint.spec.pooling
        is_causal = not checkpoint.spec.encoder
        self.pooling_prompts = pooling and PoolingPrompts(pooling, tokenizer, self.template.source, is_causal)
        self.context = config.max_seq_len_override or checkpoint.spec.max_positions
        self.vocab_size = checkpoint.spec.vocab_size
        token_id: Any = Annotated[int, msgspec.Meta(ge=0, lt=self.vocab_size)]
        self.valid_ids = list[token_id]
        eos = tokenizer.eos_token_id
        self.eos_ids = checkpoint.eos_ids | ({eos} if eos is not None and eos < self.vocab_size else set())
        self.eos_ids = self.formats.eos_ids(self.eos_ids)

    def encode(self, submission: Submission) -> list[Request]:
        """Validate and tokenize a submission, and return a request for each choice. Raises RequestError."""
        if submission.pooling:
            return [self._to_pool(submission, submission.pooling)]
        require_task(self.pooling, "generate")
        params, field = params_under_flags(submission, self.config), submission.prompt_field
        context = submission.max_seq_len or self.context
        text, prompt, images = self.tokenize(submission, context)
        # Without `max_seq_len` a single one is left to the scheduler, which knows the context for certain.
        is_ours_to_check = submission.max_seq_len or len(submission.ids) > 1
        if is_ours_to_check and len(prompt) + (params.max_tokens != 0) > context:
            raise PromptTooLongError.of(field, len(prompt), context)
        self._check_ids(prompt, field)
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.logit_bias, "logit_bias")
        echo = self._echo(text) if params.echo else ""
        settings, grammar = self.formats.prepare(submission, text if isinstance(text, str) else "", echo)
        budget = self.formats.thinking_budget(submission, prompt)
        if submission.return_prompt_ids:
            settings = msgspec.structs.replace(settings, prompt_ids=prompt)
        if grammar:  # it alone decides where the output ends
            params = dataclasses.replace(
                params, json_schema=None, regex=None, choice=None, ignore_eos=False, min_tokens=0
            )
        stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self.eos_ids)
        # Front ends made for vLLM and llama.cpp send -1 for "random".
        seed = secrets.randbits(64) if params.seed in (None, -1) else params.seed
        return [
            Request(
                request_id,
                prompt,
                params,
                _noise_key(seed, choice),
                stop_ids,
                field,
                submission.cache_salt,
                grammar,
                settings,
                budget,
                submission.client,
                images=images,
                adapter=submission.adapter,
            )
            for choice, request_id in enumerate(submission.ids)
        ]

    def tokenize(self, submission: Submission, limit: int) -> Tokenized:
        """Render and tokenize a prompt. Raises RequestError, as for text far over `limit`."""
        given, field = submission.prompt, submission.prompt_field
        if isinstance(given, Chat) and given.tools:
            check_offer(given.tools)
        if isinstance(given, Chat) and isinstance(self.template, TekkenChat):  # it tokenizes as it renders
            self._check_characters(len(str(given)), limit, field)
            self._check_tokens("\n".join(_contents(given)), limit, field)
        text = self._render(given, field) if isinstance(given, Chat) else given
        if self.images and isinstance(given, Chat) and given.images:
            encode = functools.partial(self._token_ids, submission=submission, limit=limit)
            return Tokenized(text, *self.images.tokenize(str(text), submission, encode, limit))
        prompt = text if isinstance(text, list) else self._token_ids(text, submission, limit)
        if not prompt:
            raise RequestError(f"{field} is empty: it must give at least one token", field)
        return Tokenized(text, prompt)

    def vocabulary(self) -> Vocabulary:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return Vocabulary(backend.to_str() if backend else None, self.vocab_size, sorted(self.eos_ids))

    def _to_pool(self, submission: Submission, params: PoolingParams) -> Request:
        require_task(self.pooling, "embed" if params.query is None else "score")
        assert self.pooling_prompts and not isinstance(submission.prompt, Chat)
        field, context = submission.prompt_field, submission.max_seq_len or self.context

        def encode(text: str) -> list[int]:
            if params.may_truncate:  # nothing beyond this is kept
                return self._encode_text(text[: _MAX_CHARACTERS_PER_TOKEN * max(context, 2048)], False, field)
            self._check_characters(len(text), context, field)
            self._check_tokens(text, context, field)
            return self._encode_text(text, False, field)

        ids, options = self.pooling_prompts.tokenize(submission.prompt, params, encode, context, field)
        if not ids:
            raise RequestError(f"{field} is empty: it must give at least one token", field)
        self._check_ids(ids, field)
        (id,), salt, client = submission.ids, submission.cache_salt, submission.client
        return Request(
            id, ids, submission.params, 0, frozenset(), field, salt, client=client, pooling=options
        )

    def _echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return self.plain_text.unmark(prompt) if self.plain_text else prompt
        return str(
            self.tokenizer.decode(prompt, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )

    def _render(self, chat: Chat, field: str) -> str | list[int]:
        try:
            chat = self.plain_text.mark(chat) if self.plain_text else chat
            chat = with_default_kwargs(chat, self.config)
            with render_time_limit(len(chat.messages)):
                if chat.images and self.images and isinstance(self.template, ChatTemplate):
                    return self.template.render(
                        chat, functools.partial(self.images.for_template, files=chat.images)
                    )
                return (self.harmony or self.template).render(chat)
        except RequestError as error:  # not every protocol calls them messages
            raise RequestError(str(error), field if error.param == "messages" else error.param) from None

    def _token_ids(self, text: str, submission: Submission, limit: int) -> list[int]:
        prompt, field = submission.prompt, submission.prompt_field
        self._check_characters(len(text), limit, field)
        try:
            text.encode()  # else tokenizers raises a TypeError, which would pass for a bug of ours
        except UnicodeEncodeError:
            raise RequestError(f"{field} holds half of a surrogate pair, which is not text", field) from None
        self._check_tokens(text, limit, field)
        add_special = submission.add_special_tokens
        add_special = isinstance(prompt, str) if add_special is None else add_special
        ids = self._encode_text(text, add_special, field)
        # People paste prompts that already start with BOS, and a second one harms the model.
        doubled = add_special and ids[:2] == [self.tokenizer.bos_token_id] * 2
        if doubled and self.tokenizer.num_special_tokens_to_add():
            return ids[1:]
        return ids

    def _encode_text(self, text: str, add_special: bool, field: str) -> list[int]:
        try:
            if self.plain_text and self.plain_text.marker in text:
                return self.plain_text.encode(text, add_special)
            return self.tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
        except Exception as error:
            # tokenizers raises a bare Exception, as for a word without a token, and tiktoken a ValueError.
            if type(error) is not Exception and not isinstance(error, ValueError):
                raise
            raise RequestError(f"{field} can't be tokenized: {one_line(error)}", field) from None

    def _check_tokens(self, text: str, limit: int, field: str) -> None:
        """Refuse text of far more than `limit` tokens, since tokenizing it whole takes 170 times its size.

        It counts piece by piece, until the text is surely too long, or surely cheap: at most four times the
        limit even if every remaining byte is a token. Cutting adds tokens, but comes nowhere near doubling
        them.
        """
        if len(text) <= _ALWAYS_TOKENIZED_CHARACTERS:
            return
        count, bytes_left = 0, len(text.encode())
        for start in range(0, len(text), _PIECE_CHARACTERS):
            if count + bytes_left <= 4 * limit:
                return
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._encode_text(piece, False, field))
            bytes_left -= len(piece.encode())
            if count > 2 * limit:
                read = start + len(piece)
                size = f"about {count} tokens in its first {read} characters"
                raise PromptTooLongError.of(field, count * len(text) // read, min(limit, self.context), size)

    def _check_characters(self, count: int, limit: int, field: str) -> None:
        if count > max(_ALWAYS_TOKENIZED_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * self.context):
            tokens, context = count // _USUAL_CHARACTERS_PER_TOKEN, min(limit, self.context)
            raise PromptTooLongError.of(field, tokens, context, f"{count} characters")

    def _check_ids(self, token_ids: Collection[int], field: str) -> None:
        try:
            msgspec.convert(list(token_ids), self.valid_ids)
        except msgspec.ValidationError:
            wrong = next(token for token in token_ids if not 0 <= token < self.vocab_size)
            raise RequestError(
                f"{field} has the token id {wrong}, but ids run from 0 to {self.vocab_size - 1}", field
            ) from None


def _contents(chat: Chat) -> Iterator[str]:
    """Yield the texts of messages that have not been validated yet."""
    for message in chat.messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                yield text


def _noise_key(seed: int, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())
