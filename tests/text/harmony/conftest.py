import functools

import pytest
from llguidance import LLMatcher, LLTokenizer

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import SamplingParams
from minisgl.core.completion import Completion
from minisgl.core.messages import Accepted, Chat, Submission, TokenOutput
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from tests.text.harmony.gpt_oss import shared_tokenizer


class Exchange:
    """One request, from its chat to its prompt, its grammar and its parsed output."""

    def __init__(self, encoder, vocabulary, prompt, params):
        self.tokenizer, self.vocabulary = encoder.tokenizer, vocabulary
        self.detokenizer = Detokenizer(self.tokenizer)
        [self.request] = encoder.encode(Submission(prompt, SamplingParams(**params), ids=[0]))
        self.prompt = self.tokenizer.decode(self.request.prompt)

    def allows(self, text):
        matcher = LLMatcher(self.vocabulary, self.request.grammar.source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = self.tokenizer.encode(text)
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def completion(self, said, cuts=None):
        """The reply comes in pieces, by default a token each. Without a stop token it is cut off."""
        tokens = self.tokenizer.encode(said) if isinstance(said, str) else said
        cuts = range(1, len(tokens)) if cuts is None else cuts
        spans = zip([0, *cuts], [*cuts, None], strict=True)
        events = [TokenOutput(0, tokens[start:end], None, 0) for start, end in spans]
        events[-1].finish_reason = "stop" if tokens[-1] in self.request.stop_ids else "length"
        admitted = Accepted(0, 1, self.request.params, self.request.parser_settings)
        (_, *outputs), _ = self.detokenizer.convert([admitted, *events])
        completion = Completion()
        for output in outputs:
            completion.add(output)
        return completion

    def read(self, said, cuts=None):
        reply = self.completion(said, cuts)
        return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.fixture(scope="package")
def exchange(tiny_llama):
    @functools.cache
    def served(**flags):
        config = Config(str(tiny_llama), **flags)
        encoder = Encoder(shared_tokenizer(), config, open_checkpoint(config))
        vocabulary = encoder.vocabulary()
        return encoder, LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_ids)

    def exchange(messages=({"role": "user", "content": "Hi"},), params=None, flags=None, **chat):
        prompt = messages if isinstance(messages, str) else Chat(list(messages), **chat)
        return Exchange(*served(**flags or {}), prompt, params or {})

    return exchange
