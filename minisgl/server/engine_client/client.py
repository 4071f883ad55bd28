"""The frontend's handle on the engine: it sends prompts to the tokenizers, and receives text back."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import EngineError, RequestError
from minisgl.core.changes import Change, ChangeRequest
from minisgl.core.errors import InternalError, QueueFullError
from minisgl.core.messages import (
    Abort,
    FlushCache,
    FrontendEvent,
    Heartbeat,
    Queued,
    Ready,
    Started,
    Status,
    Submission,
    TextOutput,
    TokenizerDone,
)
from minisgl.core.model_spec import Checkpoint
from minisgl.core.queries import Answer, Query, Question
from minisgl.server.engine_client.copies import check_copies
from minisgl.server.engine_client.generation import Generation
from minisgl.server.engine_client.metrics import Metrics
from minisgl.server.engine_client.tokenizer_queue import TokenizerQueue
from minisgl.server.engine_client.waiting_tokens import WaitingTokens
from minisgl.server.engine_client.watchdog import Watchdog
from minisgl.transport import AsyncInbox, Outbox

SHUTTING_DOWN = "the server is shutting down"
_STEPS_AT_ONCE = 32
_ANSWER_SECONDS = 120

_Message = Ready | Started | Status | Heartbeat | TokenizerDone | Answer | list[FrontendEvent]


class EngineClient:
    """Admits requests within the queue's limits, and routes the engine's events back to them."""

    def __init__(self, config: Config, checkpoint: Checkpoint, socket_folder: str) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.adapters = dict(config.adapter_paths)  # each loaded adapter's path, by its name
        self.model_name = config.model_names[0]
        self.sampling_defaults: dict[str, Any] = checkpoint.sampling_defaults
        self.pooling = checkpoint.spec.pooling
        self.max_images = config.max_images if checkpoint.spec.vision else 0  # in one prompt
        self.max_seq_len = 0  # known once the engine is ready
        self.status: Status | None = None  # the scheduler's latest
        self.children: list[tuple[str, int]] = []  # role and pid, from the supervisor
        self.metrics = Metrics(self.model_name, lambda: self.status)
        self.is_draining = False
        self.stopped = asyncio.Event()
        self._stop_reason = ""
        self._started = asyncio.Event()
        self._inbox = AsyncInbox(socket_folder, "frontend", _Message)
        self._scheduler = Outbox(socket_folder, "scheduler")
        self._tokenizers = TokenizerQueue(socket_folder, config.num_tokenizer or 1)
        self._watchdog = Watchdog(config, self._tokenizers)
        self._waiting_tokens = WaitingTokens(config.max_waiting_tokens)
        self._next_id = 0
        self._tracked: dict[int, Generation] = {}  # what the engine is working on
        self._open: set[Generation] = set()  # what a client is waiting for, or still reading
        self._num_open_sequences = 0  # a query counts as one
        self._asked: dict[int, asyncio.Queue[Answer | None]] = {}  # None: the engine has stopped

    def check_health(self) -> None:
        """Raises EngineError unless a request would be served now."""
        if self.stopped.is_set() or self.is_draining:
            raise EngineError("the server is stopping")
        if not self._started.is_set():
            raise EngineError("the model is loading")
        if self.status and self.status.recovering:
            raise EngineError("the workers are being restarted")
        if self.status and self.status.outage:
            raise EngineError(self.status.outage)
        self._watchdog.check_health()

    async def ready(self) -> None:
        """Waits while the model loads. Raises EngineError once the engine has stopped."""
        await self._started.wait()
        if self.stopped.is_set():
            raise EngineError(self._stop_reason)

    @asynccontextmanager
    async def generate(
        self, submissions: list[Submission], names: Collection[str] = ()
    ) -> AsyncIterator[Generation]:
        """Submit one request's prompts, and yield its `Generation` once all of them are admitted.

        Leaving the block aborts whatever still runs, and so does `abort` with one of `names`.
        Raises RequestError, QueueFullError or EngineError.
        """
        with self._place_in_queue(submissions) as generation:
            generation.names = names
            await self.ready()
            n, context = submissions[0].params.n, self.max_seq_len  # all prompts have the same n
            bound = functools.partial(generation.bounded, context=context)
            submissions = [
                replace(
                    one,
                    params=bound(one.params),
                    ids=[*range(id, id + n)],
                    max_seq_len=context,
                    client=generation.ids.start,
                )
                for one, id in zip(submissions, generation.ids[::n], strict=True)
            ]
            self._waiting_tokens.add(submissions)
            self._tracked |= dict.fromkeys(generation.ids, generation)
            for submission in submissions:
                self._tokenizers.put(submission.ids[0], submission)
            await generation.admitted()
            yield generation

    async def ask(self, question: Question) -> Any:
        """Send a query, such as /tokenize, to a tokenizer for its answer. Raises as `generate` does."""
        with self._room_for(1, "body") as [id]:
            try:
                return await self._answer(
                    id, "tokenizer", lambda: self._tokenizers.put(id, Query(id, question)), _ANSWER_SECONDS
                )
            finally:
                self._tokenizers.withdraw([id])

    async def flush_cache(self) -> None:
        """Empty the prefix cache, and wait until the scheduler has done so."""
        id, self._next_id = self._next_id, self._next_id + 1
        await self._answer(id, "scheduler", lambda: self._scheduler.send([FlushCache(id)]), _ANSWER_SECONDS)

    async def apply(self, change: Change) -> str:
        """Has the engine make a change, however long that takes. Returns the weights' version after it."""
        id, self._next_id = self._next_id, self._next_id + 1
        send = functools.partial(self._scheduler.send, [ChangeRequest(id, change)])
        return str(await self._answer(id, "scheduler", send, seconds=None))

    def abort(self, name: str | None) -> int:
        """Ends the requests of this name, or all, with what they have so far. Returns their number."""
        found = [one for one in self._open if name is None or name in one.names]
        for generation in found:
            generation.is_aborted = True  # the sequences that are not queued yet follow once they are
            choices = zip(generation.ids, generation.completions, strict=True)
            self._abort(id for id, choice in choices if choice.num_prompt_tokens)
        return len(found)

    async def receive_forever(self) -> None:
        """Dispatch the messages from the other processes: outputs, status, heartbeats and answers."""
        num_loading = len(self._tokenizers) + 2  # with the detokenizer and the scheduler
        while True:
            # When we fall behind, a stream gets several steps' tokens in one write, and so we catch up.
            for message in await self._inbox.receive_waiting(_STEPS_AT_ONCE):
                if isinstance(message, list):
                    self._route(message)
                elif isinstance(message, Started):
                    for generation in filter(None, map(self._tracked.get, message.ids)):
                        generation.started_at = generation.started_at or time.monotonic()
                elif isinstance(message, Status):
                    self.status = message
                    self._watchdog.heard_from("scheduler")
                elif isinstance(message, Heartbeat):
                    self._watchdog.heard_from(message.role, message.index)
                elif isinstance(message, TokenizerDone):
                    self._watchdog.tokenizer_finished_one(message.index)
                    self._tokenizers.finished_one(message.index)
                elif isinstance(message, Answer):
                    if asker := self._asked.get(message.id):
                        asker.put_nowait(message)
                else:
                    self.max_seq_len = message.max_seq_len or self.max_seq_len
                    if not (num_loading := num_loading - 1):
                        self._started.set()
            await asyncio.sleep(0)  # a receive that finds a message doesn't let other tasks run

    async def watch_forever(self) -> None:
        """Check all timeouts once a second, so that no token needs a timer. Raises EngineError."""
        await self._started.wait()
        while True:
            await asyncio.sleep(1)
            self._watchdog.tick()
            for generation in self._open:
                generation.tick()
                if generation.error:  # its reply may be blocked in a write, and can't clean up
                    self._abandon(generation)

    def drain(self) -> None:
        """Refuse new requests, and stop when the open ones have ended or their time is up."""
        self.is_draining = True
        seconds = self.config.drain_timeout if self._num_open_sequences and self._started.is_set() else 0
        asyncio.get_running_loop().call_later(seconds, self.stop, SHUTTING_DOWN)

    def stop(self, reason: str) -> None:
        """Fail every open request, and every later one."""
        self._stop_reason = self._stop_reason or reason
        self.stopped.set()
        self._started.set()
        for generation in self._tracked.values():
            generation.fail(EngineError(self._stop_reason))
        self._tracked.clear()
        for asker in self._asked.values():
            asker.put_nowait(None)

    def close(self) -> None:
        self._inbox.close()
        self._scheduler.close()
        self._tokenizers.close()

    async def _answer(self, id: int, role: str, send: Callable[[], None], seconds: float | None) -> Any:
        """Sends a message to another process, and waits for the `Answer` with this id."""
        await self.ready()
        self._asked[id] = asyncio.Queue()
        try:
            send()
            answer = await asyncio.wait_for(self._asked[id].get(), seconds)
        except TimeoutError:
            raise EngineError(f"the {role} did not answer within {seconds} s") from None
        finally:
            del self._asked[id]
        if answer is None:
            raise EngineError(self._stop_reason)
        if answer.has_failed:
            raise InternalError
        if answer.refusal:
            raise answer.refusal.error()
        return answer.value

    @contextmanager
    def _place_in_queue(self, submissions: list[Submission]) -> Iterator[Generation]:
        """Open a `Generation`. On leaving, abort what is left of it and record its metrics."""
        count = sum(submission.params.n for submission in submissions)
        field = submissions[0].list_field if len(submissions) > 1 else "n"
        check_copies(submissions, count, field)
        with self._room_for(count, field) as ids:
            generation = Generation(ids, submissions[0].params)
            self._open.add(generation)
            try:
                yield generation
            except (RequestError, EngineError, QueueFullError) as error:
                generation.fail(error)  # for the metrics
                raise
            except Exception:
                generation.fail(InternalError())
                raise
            finally:
                self._abandon(generation)
                self._open.remove(generation)
                self.metrics.count_ended(generation)

    @contextmanager
    def _room_for(self, count: int, field: str) -> Iterator[range]:
        """Allocate `count` request ids, which count against the queue's limit until the block is left."""
        self._check_room(count, field)
        self._next_id += count
        self._num_open_sequences += count
        try:
            yield range(self._next_id - count, self._next_id)
        finally:
            self._num_open_sequences -= count
            if self.is_draining and not self._num_open_sequences:
                self.stop(SHUTTING_DOWN)

    def _check_room(self, count: int, field: str) -> None:
        if self.is_draining:
            raise EngineError(SHUTTING_DOWN)
        room = self.config.max_running_requests + self.config.max_waiting_requests
        if count > room:
            self.metrics.count("rejected")
            raise RequestError(f"{field} asks for {count} sequences, but this server holds {room}", field)
        if self._num_open_sequences + count > room:
            self.metrics.count("queue_full")
            raise QueueFullError(
                f"the queue is full: {self._num_open_sequences} of {room} sequences are open, "
                f"and this request has {count}; try again later"
            )

    def _route(self, events: list[FrontendEvent]) -> None:
        """Deliver one step's events to their generations."""
        to_abort, earlier_outputs, now = [], [], time.monotonic()
        for event in events:
            if generation := self._tracked.get(event.id):
                if isinstance(event, Queued):
                    self._count_tokens(event, generation)
                    if generation.is_aborted:
                        to_abort.append(event.id)
                else:
                    self._waiting_tokens.remove(event.id)
                generation.deliver(event)
                if isinstance(event, TextOutput):
                    earlier_outputs.append(generation.last_output_at.get(event.id))
                    generation.last_output_at[event.id] = now
                    if event.finish_reason:
                        del self._tracked[event.id]
            elif isinstance(event, Queued):
                to_abort.append(event.id)  # its abort overtook it while it was being tokenized
        self._abort(to_abort)
        self.metrics.token_gaps.observe_step(earlier_outputs, now)

    def _count_tokens(self, event: Queued, generation: Generation) -> None:
        """Replace a waiting prompt's estimated length by the real one, and fail it if over the limit."""
        try:
            self._waiting_tokens.correct(event.id, event.num_prompt_tokens, event.num_image_bytes)
        except (RequestError, QueueFullError) as error:
            generation.fail(error)
            for id in generation.ids:  # at once, or they would count against the next prompt too
                self._waiting_tokens.remove(id)

    def _abandon(self, generation: Generation) -> None:
        for id in generation.ids:
            self._waiting_tokens.remove(id)
        self._tokenizers.withdraw(generation.ids)
        self._abort(id for id in generation.ids if self._tracked.pop(id, None))

    def _abort(self, ids: Iterable[int]) -> None:
        if aborts := [Abort(id) for id in ids]:
            self._scheduler.send(aborts)
