"""Incremental detokenization: turns the scheduler's tokens into text that is safe to stream."""

import codecs

from transformers import PreTrainedTokenizerBase

from minisgl.core.logprob import Logprob
from minisgl.core.messages import Abort, Accepted, Failed, SchedulerEvent, TextEvent, TextOutput, TokenOutput
from minisgl.core.parser_settings import ParserSettings
from minisgl.text.failures import log_failure
from minisgl.text.harmony.parser import HarmonyParser
from minisgl.text.parsers.reply_parser import ReplyParser
from minisgl.text.stop_strings import StopStrings
from minisgl.text.tokenization.token_bytes import TokenBytes


class Detokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.token_bytes = TokenBytes(tokenizer)
        self.streams: dict[int, _TextStream] = {}

    def convert(self, events: list[SchedulerEvent]) -> tuple[list[TextEvent], list[Abort]]:
        """Convert one step's events to text. Also returns aborts for requests that a stop string or bug
        ended.
        """
        converted: list[TextEvent] = []
        aborts: list[Abort] = []
        admitted = None
        for event in events:
            try:
                if isinstance(event, TokenOutput):
                    if stream := self.streams.get(event.id):  # else it ran on past a stop string
                        converted.append(output := stream.convert(event))
                        if output.finish_reason:
                            del self.streams[event.id]
                            if not event.finish_reason:
                                aborts.append(Abort(event.id))
                    continue
                if isinstance(event, Accepted):
                    # The choices of a prompt come together, each with a copy. Only one is kept.
                    if not admitted or (admitted.params, admitted.parser_settings) != (
                        event.params,
                        event.parser_settings,
                    ):
                        admitted = event
                    kind = _HarmonyStream if admitted.parser_settings.harmony_tokens else _TextStream
                    self.streams[event.id] = kind(admitted, self.token_bytes)
                elif isinstance(event, Failed) and not self.streams.pop(event.id, None):
                    continue  # a stop string had already ended it
                converted.append(event)
            except BaseException as error:
                converted.append(self.fail(event.id, error))
                aborts.append(Abort(event.id))
        return converted, aborts

    def fail(self, id: int, error: BaseException) -> Failed:
        """Logs an unexpected error, forgets the request, and returns its last event."""
        log_failure(error, "its output was turned into text")
        self.streams.pop(id, None)
        return Failed.internally(id)


class _TextStream:
    """One sequence's detokenizer state: partial UTF-8, held-back stop strings, and its parser."""

    def __init__(self, admitted: Accepted, token_bytes: TokenBytes) -> None:
        self.params = params = admitted.params
        settings = admitted.parser_settings
        self.echo = settings.echo
        self.parser = self._new_parser(settings)
        self.token_bytes = token_bytes
        self.hidden_ids = token_bytes.special_ids if params.skip_special_tokens else set()
        if settings.marker_ids:
            self.hidden_ids = self.hidden_ids - settings.marker_ids
        # It holds back an incomplete character and nothing else.
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.stops = StopStrings(params.stop, params.include_stop_str_in_output) if params.stop else None
        self.num_tokens = 0

    def convert(self, event: TokenOutput) -> TextOutput:
        output = self._decode(event)
        if self.parser:
            self.parser.part(output)
        if self.echo:
            output.text, self.echo = self.echo + output.text, ""
        output.pooled, output.weight_version = event.pooled, event.weight_version
        if event.logprobs:
            output.logprobs = self._with_bytes(event.logprobs[: len(output.token_ids)])
            for entry in output.logprobs:
                if entry.token_id in self.hidden_ids and entry.token_id != output.matched_stop:
                    entry.token_bytes = b""  # so that the tokens' bytes add up to the text
        if event.prompt_logprobs:
            output.prompt_logprobs = self._with_bytes(event.prompt_logprobs)
        return output

    def _new_parser(self, settings: ParserSettings) -> ReplyParser | HarmonyParser | None:
        return ReplyParser(settings) if settings.reasoning_parser or settings.tool_parser else None

    def _with_bytes(self, logprobs: list[Logprob]) -> list[Logprob]:
        """Add each token's bytes to its logprob entry."""
        for entry in logprobs:
            entry.token_bytes = self.token_bytes[entry.token_id]
            entry.top_bytes = [self.token_bytes[token] for token in entry.top_ids]
        return logprobs

    def _decode(self, event: TokenOutput) -> TextOutput:
        """Decode an event's tokens, and cut the text at any stop string or stop token."""
        output = TextOutput(event.id, "", event.token_ids, event.finish_reason, event.num_cached_tokens)
        tokens = event.token_ids
        if event.finish_reason == "stop":
            output.matched_stop = tokens[-1]
            tokens = tokens if self.params.include_stop_str_in_output else tokens[:-1]
        for count, token in enumerate(tokens, 1):
            self.num_tokens += 1
            text, stop = self._read(token)
            output.text += text
            if stop is not None:
                output.token_ids, output.finish_reason, output.matched_stop = tokens[:count], "stop", stop
                return output
        if event.finish_reason:
            output.text += self._flush()
        return output

    def _read(self, token: int) -> tuple[str, str | None]:
        """Return the text that is safe to send after this token, and any stop string that it completes."""
        return self._until_stop("" if token in self.hidden_ids else self.utf8.decode(self.token_bytes[token]))

    def _until_stop(self, text: str) -> tuple[str, str | None]:
        return (
            self.stops.feed(text) if self.stops and self.num_tokens > self.params.min_tokens else (text, None)
        )

    def _flush(self) -> str:
        """Give up what was held back, since nothing can complete it any more."""
        return (self.stops.flush() if self.stops else "") + self.utf8.decode(b"", final=True)


class _HarmonyStream(_TextStream):
    """Passes all text straight to the parser. Stop strings match within a message's body, never a header."""

    parser: HarmonyParser

    def _new_parser(self, settings: ParserSettings) -> HarmonyParser:
        return HarmonyParser(settings)

    def _read(self, token: int) -> tuple[str, str | None]:
        if control := self.parser.settings.harmony_tokens.get(token):
            self._flush()
            self.parser.control(control)
        elif token not in self.token_bytes.special_ids:
            text, stop = self._until_stop(self.parser.header_text(self.utf8.decode(self.token_bytes[token])))
            self.parser.body_text(text)
            return "", stop
        return "", None

    def _flush(self) -> str:
        self.parser.body_text(super()._flush())
        return ""
