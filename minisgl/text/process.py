"""The tokenizer and detokenizer processes."""

import gc
import sys
import threading
import time
from contextlib import closing

import msgspec

from minisgl.child import ChildArgs
from minisgl.core import RequestError
from minisgl.core.messages import (
    MAX_COPIED_BYTES,
    Abort,
    Accepted,
    Choices,
    Failed,
    Heartbeat,
    Queued,
    Ready,
    Rejected,
    Request,
    SchedulerEvent,
    Submission,
    TokenizerDone,
)
from minisgl.core.queries import Answer, Query
from minisgl.text.answers import answer
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from minisgl.text.failures import log_failure
from minisgl.text.tokenization.tokenizer import load_tokenizer
from minisgl.transport import Inbox, Outbox

_HEARTBEAT_SECONDS = 1
# While a template is rendered, the detokenizer waits this long for the GIL after each system call.
_DETOKENIZER_GIL_WAIT_SECONDS = 0.0005
_WORK = msgspec.msgpack.Decoder(Submission | Query)


def main(args: ChildArgs) -> None:
    tokenizer = load_tokenizer(args.checkpoint, args.socket_folder)
    encoder, detokenizer = Encoder(tokenizer, args.config, args.checkpoint), Detokenizer(tokenizer)
    gc.freeze()  # a collection that walked all of transformers would stall every stream
    sys.setswitchinterval(_DETOKENIZER_GIL_WAIT_SECONDS)
    if args.role == "tokenizer":
        # On a thread of its own, so that a long prompt isn't taken for a stuck process.
        threading.Thread(target=_beat_forever, args=(args,), daemon=True).start()
        _encode_forever(encoder, args)
    (to_scheduler := Outbox(args.socket_folder, "vocabulary")).send(encoder.vocabulary())
    if not args.config.num_tokenizer:
        # On a thread of its own, so that a long prompt doesn't hold up the streams.
        threading.Thread(target=_encode_forever, args=(encoder, args), daemon=True).start()
    with closing(to_scheduler):  # closed any sooner, it would drop its message
        _detokenize_forever(detokenizer, args.socket_folder)


def _beat_forever(args: ChildArgs) -> None:
    frontend = Outbox(args.socket_folder, "frontend")
    while True:
        frontend.send(Heartbeat(args.role, args.index))
        time.sleep(_HEARTBEAT_SECONDS)


class _Ids(msgspec.Struct):
    """Just the ids of a submission or query, so that one that can't be decoded can still be failed."""

    ids: list[int] = []
    id: int | None = None


def _encode_forever(encoder: Encoder, args: ChildArgs) -> None:
    folder = args.socket_folder
    inbox = Inbox(folder, f"tokenizer-{args.index}", msgspec.Raw)
    scheduler, frontend = Outbox(folder, "scheduler"), Outbox(folder, "frontend")
    frontend.send(Ready())
    while True:
        handle_work(inbox.receive(), encoder, scheduler, frontend)
        frontend.send(TokenizerDone(args.index))


def handle_work(raw: msgspec.Raw, encoder: Encoder, scheduler: Outbox, frontend: Outbox) -> None:
    """Encodes a submission or answers a query. Whatever goes wrong fails only that one."""
    try:
        message = _WORK.decode(raw)
        if isinstance(message, Query):
            frontend.send(answer(message, encoder))
            return
        try:
            requests = encoder.encode(message)
            _check_copies(requests)
            scheduler.send([Choices.of(requests)])
        except RequestError as error:
            frontend.send([Rejected.of(id, error) for id in message.ids])
    except BaseException as error:
        log_failure(error, "it was in the tokenizer")
        sent = msgspec.msgpack.decode(raw, type=_Ids)
        failed = [Failed.internally(id) for id in sent.ids]
        frontend.send(failed if sent.id is None else Answer(sent.id, has_failed=True))


def _check_copies(requests: list[Request]) -> None:
    """Refuse a request whose parser settings, which are copied for each choice, are too large in all."""
    count = len(requests)
    if (
        count > 1
        and (size := len(msgspec.msgpack.encode(requests[0].parser_settings))) * count > MAX_COPIED_BYTES
    ):
        raise RequestError(
            f"n asks for {count} sequences, each with {size} bytes of its prompt or tool parameters; "
            f"together they may have {MAX_COPIED_BYTES // 2**20} MiB, so split the request",
            "n",
        )


def _detokenize_forever(detokenizer: Detokenizer, folder: str) -> None:
    inbox = Inbox(folder, "detokenizer", list[SchedulerEvent])
    scheduler, frontend = Outbox(folder, "scheduler"), Outbox(folder, "frontend")
    frontend.send(Ready())
    last_beat = time.monotonic()
    while True:
        if (now := time.monotonic()) - last_beat >= _HEARTBEAT_SECONDS:
            frontend.send(Heartbeat("detokenizer", 0))
            last_beat = now
        if not inbox.poll(_HEARTBEAT_SECONDS):
            continue
        handle_events(inbox.receive(), detokenizer, scheduler, frontend)


def handle_events(
    events: list[SchedulerEvent], detokenizer: Detokenizer, scheduler: Outbox, frontend: Outbox
) -> None:
    """Sends one step's events on as text."""
    converted, aborts = detokenizer.convert(events)
    outgoing = [
        Queued(one.id, one.num_prompt_tokens, one.parser_settings.prompt_ids, one.num_image_bytes)
        if isinstance(one, Accepted)
        else one
        for one in converted
    ]
    try:
        if outgoing:
            frontend.send(outgoing)
    except Exception:  # one of them can't be encoded, such as half a surrogate pair from a parser
        for event in outgoing:
            try:
                frontend.send([event])
            except Exception as error:
                frontend.send([detokenizer.fail(event.id, error)])
                aborts.append(Abort(event.id))
    if aborts:
        scheduler.send(aborts)
