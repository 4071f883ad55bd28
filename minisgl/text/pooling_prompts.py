"""Tokenizes the text that is to be embedded, or the query and document that are to be scored."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from minisgl.core import RequestError, StartupError
from minisgl.core.errors import PromptTooLongError
from minisgl.core.pooling import PoolingOptions, PoolingParams, PoolingSpec

Encode = Callable[[str], list[int]]  # without special tokens

_DOCUMENT = "made_up_document"
# The prompt that Qwen3-Reranker was trained on, from its model card.
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class _Limit(NamedTuple):
    tokens: int
    may_truncate: bool
    field: str

    def room_for(self, count: int, num_fixed: int) -> int:
        """How many of `count` tokens stay, beside some that can't be cut."""
        if count + num_fixed <= self.tokens:
            return count
        if self.may_truncate and num_fixed < self.tokens:
            return self.tokens - num_fixed
        size = (
            f"{num_fixed} tokens that can't be cut"
            if self.may_truncate
            else f"{count + num_fixed} tokens, and truncate_prompt_tokens is not set"
        )
        raise PromptTooLongError.of(self.field, count + num_fixed, self.tokens, size)


class PoolingPrompts:
    def __init__(
        self, spec: PoolingSpec, tokenizer: PreTrainedTokenizerBase, template: str | None, is_causal: bool
    ) -> None:
        """`template` is the chat template, which a causal reranker may have for a query and a document."""
        self.spec, self.tokenizer, self.template = spec, tokenizer, None
        self.label_ids = tuple(map(self._label_id, spec.labels)) if is_causal else ()
        if self.label_ids and re.search(r"""["']document["']""", template or ""):
            self.template = template
            if _DOCUMENT not in self._render("", "a"):
                raise StartupError("the chat template leaves out a message whose role is document")
        # The special tokens that the tokenizer puts around one text, or around and between two.
        texts = ["a"] * (2 if spec.task == "score" and not is_causal else 1)
        probe = tokenizer(*texts, return_special_tokens_mask=True)
        self.specials: list[list[int]] = [[]]
        for is_special, run in itertools.groupby(
            zip(probe["special_tokens_mask"], probe["input_ids"], strict=True), lambda pair: pair[0]
        ):
            if is_special:
                self.specials[-1] += [token for _, token in run]
            else:
                self.specials.append([])
        self.specials += [[]] * (len(texts) + 1 - len(self.specials))
        self.has_types = any(probe.get("token_type_ids", ()))

    def tokenize(
        self, given: str | list[int], params: PoolingParams, encode: Encode, context: int, field: str
    ) -> tuple[list[int], PoolingOptions]:
        """Raises RequestError, as for a prompt beyond the context that may not be truncated."""
        wanted = params.truncate_prompt_tokens
        if wanted is not None and not (wanted == -1 or 0 < wanted <= context):
            message = f"truncate_prompt_tokens must be from 1 to the context, {context}, or -1 for that"
            raise RequestError(message, "truncate_prompt_tokens")
        limit = _Limit(wanted if wanted and wanted > 0 else context, params.may_truncate, field)
        read = (lambda text: encode(text.lower())) if self.spec.lower_case else encode
        if params.query is None:
            return self._embedded(given, params, read, limit)
        assert isinstance(given, str)
        return (self._causal_pair if self.label_ids else self._pair)(given, params, read, limit)

    def _embedded(
        self, given: str | list[int], params: PoolingParams, encode: Encode, limit: _Limit
    ) -> tuple[list[int], PoolingOptions]:
        if params.dimensions is not None and not 0 < params.dimensions <= self.spec.size:
            raise RequestError(f"dimensions must be from 1 to this model's {self.spec.size}", "dimensions")
        dimensions = params.dimensions or self.spec.dimensions
        if isinstance(given, list):
            if params.prompt_name or params.instruction:
                raise RequestError("a prompt can't be put before token ids", limit.field)
            return given[: limit.room_for(len(given), 0)], PoolingOptions(dimensions=dimensions)
        (before, after), prompt = self.specials, self._prompt(params)
        ids = encode(prompt + given)
        ids = before + ids[: limit.room_for(len(ids), len(before + after))] + after
        skipped = len(before) + len(encode(prompt)) if prompt and not self.spec.include_prompt else 0
        return ids, PoolingOptions(min(skipped, len(ids) - 1), dimensions=dimensions)

    def _pair(
        self, document: str, params: PoolingParams, encode: Encode, limit: _Limit
    ) -> tuple[list[int], PoolingOptions]:
        """Truncation takes from the longer of the two first, as in sentence-transformers."""
        before, between, after = self.specials
        first, second = (
            encode(f"{self._prompt(params)}{params.query}"),
            encode(document)[: params.max_document_tokens],
        )
        room = limit.room_for(len(first) + len(second), len(before + between + after))
        shorter = min(len(first), len(second), room // 2)
        kept = shorter if len(first) <= len(second) else room - shorter
        head = before + first[:kept] + between
        return head + second[: room - kept] + after, PoolingOptions(
            second_from=len(head) if self.has_types else None
        )

    def _causal_pair(
        self, document: str, params: PoolingParams, encode: Encode, limit: _Limit
    ) -> tuple[list[int], PoolingOptions]:
        """Truncation takes from the document, so that the prompt still ends where the model answers."""
        head, _, tail = self._render(self._prompt(params), params.query or "").rpartition(_DOCUMENT)
        ids, after = encode(head + document), encode(tail)
        if params.may_truncate:
            fixed = len(encode(head.rstrip(" ")))  # a space belongs to the document's first token
            own = ids[fixed:][: params.max_document_tokens]
            ids = ids[:fixed] + own[: limit.room_for(len(own), fixed + len(after))]
        limit.room_for(len(ids), len(after))
        return ids + after, PoolingOptions(label_ids=self.label_ids)

    def _render(self, instruction: str, query: str) -> str:
        if not self.template:
            return _QWEN_PROMPT.format(
                instruction=instruction or _QWEN_INSTRUCTION, query=query, document=_DOCUMENT
            )
        turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", _DOCUMENT)]
        messages = [{"role": role, "content": content} for role, content in turns]
        options = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": True}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _prompt(self, params: PoolingParams) -> str:
        if params.instruction is not None:
            if params.prompt_name:
                raise RequestError("give either instruction or prompt_name", "instruction")
            return params.instruction
        name = params.prompt_name or self.spec.default_prompt_name
        if name and name not in self.spec.prompts:
            known = ", ".join(self.spec.prompts) or "none"
            raise RequestError(f"this model has no prompt {name!r:.40}; it has {known}", "prompt_name")
        return self.spec.prompts.get(name or "", "")

    def _label_id(self, label: str | int) -> int:
        ids = [label] if isinstance(label, int) else self.tokenizer.encode(label, add_special_tokens=False)
        if len(ids) != 1 or not 0 <= ids[0] < len(self.tokenizer):
            raise StartupError(f"a reranker answers with one token, and {label!r} is none in this tokenizer")
        return int(ids[0])
