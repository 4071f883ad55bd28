"""An unexpected exception fails one request with a 500, and leaves a traceback in the log."""

import asyncio
import json
from types import SimpleNamespace

import msgspec
import pytest

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import SamplingParams
from minisgl.core.messages import Abort, Accepted, Failed, Queued, Submission, TextOutput, TokenOutput
from minisgl.core.parser_settings import ParserSettings
from minisgl.core.queries import Answer, Query, Tokenize
from minisgl.server.protocols.openai.formats import CompletionFormat
from minisgl.text import process
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from minisgl.text.parsers.reply_parser import ReplyParser
from tests.checkpoints import byte_tokenizer
from tests.server.calls import data_of, refusal
from tests.server.engine_client.test_engine_seam import run, text


class Panic(BaseException):
    """As pyo3's PanicException."""


def raising(kind):
    def broken(*_, **__):
        raise kind("planted")

    return broken


class Sent(list):
    def send(self, message):
        msgspec.msgpack.encode(message)
        self.append(message)


@pytest.fixture
def tokenizer(tiny_llama):
    config = Config(str(tiny_llama))
    encoder = Encoder(byte_tokenizer(), config, open_checkpoint(config))

    def handle(message):
        scheduler, frontend = Sent(), Sent()
        process.handle_work(msgspec.Raw(msgspec.msgpack.encode(message)), encoder, scheduler, frontend)
        return scheduler, frontend

    return SimpleNamespace(encoder=encoder, handle=handle)


@pytest.mark.parametrize("kind", [KeyError, MemoryError, Panic])
def test_in_the_tokenizer(tokenizer, monkeypatch, caplog, kind):
    submission = Submission("Hi", SamplingParams(n=2), ids=[3, 4])
    with monkeypatch.context() as patch:
        patch.setattr(type(tokenizer.encoder.tokenizer), "encode", raising(kind))
        assert tokenizer.handle(submission) == ([], [[Failed.internally(3), Failed.internally(4)]])
        assert tokenizer.handle(Query(0, Tokenize(submission))) == ([], [Answer(0, has_failed=True)])
    assert [record.exc_info[0] for record in caplog.records] == [kind] * 2
    [[choices]], _ = tokenizer.handle(submission)
    assert choices.first.prompt == [*b"Hi"]


def test_in_a_submission_that_cannot_be_decoded(tokenizer):
    assert tokenizer.handle(Submission(5, SamplingParams(), ids=[3])) == ([], [[Failed.internally(3)]])


def test_an_echo_of_ids_is_bounded_before_each_choice_copies_it(tokenizer, monkeypatch):
    monkeypatch.setattr(process, "MAX_COPIED_BYTES", 1000)
    scheduler, [rejected] = tokenizer.handle(Submission([97] * 500, SamplingParams(echo=True), ids=[0, 1]))
    assert (scheduler, [event.param for event in rejected]) == ([], ["n", "n"])


def half_a_surrogate(_, output):
    output.text = "\ud83e"


@pytest.mark.parametrize(
    ("method", "broken"),
    [("__init__", raising(KeyError)), ("part", raising(Panic)), ("part", half_a_surrogate)],
    ids=["at the start", "a panic", "unsendable"],
)
def test_in_the_detokenizer(monkeypatch, caplog, method, broken):
    monkeypatch.setattr(ReplyParser, method, broken)
    detokenizer, scheduler, frontend = Detokenizer(byte_tokenizer()), Sent(), Sent()
    step = [TokenOutput(id, [97], None, 0) for id in (1, 2)]
    admitted = [
        Accepted(1, 1, SamplingParams(), ParserSettings(tool_parser="hermes")),
        Accepted(2, 1, SamplingParams()),
    ]
    for events in (admitted, step, step):
        process.handle_events(events, detokenizer, scheduler, frontend)
    said = [event for events in frontend for event in events if not isinstance(event, Queued)]
    assert said == [Failed.internally(1), *[TextOutput(2, "a", [97], None, 0)] * 2]
    assert (scheduler, [*detokenizer.streams]) == ([[Abort(1)]], [2])
    assert "Traceback" in caplog.text


def test_ctrl_c_is_no_bug(monkeypatch):
    monkeypatch.setattr(ReplyParser, "__init__", raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        Detokenizer(byte_tokenizer()).convert(
            [Accepted(1, 1, SamplingParams(), ParserSettings(tool_parser="hermes"))]
        )


def test_the_client_gets_a_500(monkeypatch, caplog):
    async def scenario(engine):
        response = engine.post(stream=True)
        [id] = (await engine.tokenizer.receive()).ids
        engine.frontend.send([Failed.internally(id)])
        error = refusal(await response, 500)

        response = asyncio.create_task(engine.http.get("/tokenizer_info"))
        query = msgspec.msgpack.decode(await engine.tokenizer.socket.recv(), type=Query)
        engine.frontend.send(Answer(query.id, has_failed=True))
        assert refusal(await response, 500) == error

        for event in (Failed.internally, text):  # a bug in the detokenizer, and one in the stream's format
            response = engine.post(stream=True)
            engine.frontend.send([event(*await engine.admit())])
            assert json.loads(data_of((await response).text)[-1]) == {"error": error}
        assert 'minisgl_requests_total{outcome="failed"} 3' in (await engine.http.get("/metrics")).text

    monkeypatch.setattr(CompletionFormat, "update", raising(KeyError))
    run(scenario)
    assert "planted" in caplog.text
