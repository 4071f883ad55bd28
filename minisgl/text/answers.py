"""Answers the frontend's tokenizer queries: tokenize, detokenize and tokenizer info."""

from minisgl.core import RequestError
from minisgl.core.messages import Rejected, Submission
from minisgl.core.queries import Answer, Detokenize, Query, Tokenize
from minisgl.text.encoder import Encoder

_ALWAYS_DETOKENIZED_TOKENS = 200_000
_ALWAYS_COUNTED_TOKENS = 2**18  # clients count a conversation to learn that it has outgrown the context


def answer(query: Query, encoder: Encoder) -> Answer:
    try:
        match query.question:
            case Tokenize(submission):
                return Answer(query.id, _tokenize(submission, encoder))
            case Detokenize() as question:
                return Answer(query.id, _detokenize(question, encoder))
        return Answer(query.id, _describe(encoder))
    except RequestError as error:
        return Answer(query.id, refusal=Rejected.of(query.id, error))


def _tokenize(submission: Submission, encoder: Encoder) -> list[int]:
    if submission.prompt == "":  # it can't be run, but it can be counted
        return encoder.tokenizer.encode("", add_special_tokens=submission.add_special_tokens is not False)
    return encoder.tokenize(submission, max(_ALWAYS_COUNTED_TOKENS, encoder.context)).ids


def _detokenize(question: Detokenize, encoder: Encoder) -> str:
    token_ids = question.token_ids
    if len(token_ids) > (limit := max(_ALWAYS_DETOKENIZED_TOKENS, encoder.context)):
        raise RequestError(f"tokens has {len(token_ids)} ids, but may have at most {limit}", "tokens")
    if not all(0 <= token < encoder.vocab_size for token in token_ids):
        raise RequestError(f"tokens takes ids from 0 to {encoder.vocab_size - 1}", "tokens")
    known = len(encoder.tokenizer)  # a model's vocabulary is often padded beyond its tokenizer's
    return encoder.tokenizer.decode(
        [token for token in token_ids if token < known],
        skip_special_tokens=question.skip_special_tokens,
        clean_up_tokenization_spaces=False,
    )


def _describe(encoder: Encoder) -> dict[str, str | None]:
    tokens = {name: getattr(encoder.tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    return tokens | {"chat_template": encoder.template.source}
