"""The scheduler process: requests in, tokens out. The workers are its children, so it can replace them."""

import dataclasses
import logging
import time
from collections import deque

from minisgl.checkpoint.adapter_files import first_adapters
from minisgl.child import ChildArgs, run_as_child
from minisgl.console import waiting_for
from minisgl.core import EngineError, RequestError, SamplingParams, StartupError
from minisgl.core.changes import Applied, ChangeRequest, Sleep, WorkerChange
from minisgl.core.messages import (
    Abort,
    Choices,
    Failed,
    FlushCache,
    Ready,
    Rejected,
    Request,
    SchedulerCommand,
    SchedulerEvent,
    Vocabulary,
)
from minisgl.core.pooling import no_output
from minisgl.core.queries import Answer
from minisgl.engine.engine import Engine
from minisgl.engine.grammars import Grammars
from minisgl.engine.status import StatusReport
from minisgl.engine.worker_group import WorkerGroup, with_pools_of
from minisgl.transport import Inbox, Outbox

logger = logging.getLogger("minisgl.engine")  # __name__ is __main__ here

_POLL_SECONDS = 0.1
_MESSAGES_PER_STEP = 256  # so that a flood of requests can't hold up the running streams
_SLOWER_START = 4  # how many times longer than the first start a restart may take
_PROBE_TOKENS = 4  # in the prompt, and in the output, of the request that tests new workers


class SchedulerProcess:
    def __init__(self, args: ChildArgs) -> None:
        self.config, self.checkpoint, self.folder = args.config, args.checkpoint, args.socket_folder
        self.inbox = Inbox(self.folder, "scheduler", list[Choices | Abort | FlushCache | ChangeRequest])
        self.detokenizer, self.frontend = Outbox(self.folder, "detokenizer"), Outbox(self.folder, "frontend")
        adapters = first_adapters(self.config)  # before the workers start, so that a bad one fails quickly
        launched = time.monotonic()
        self.workers = WorkerGroup(self.config, self.checkpoint, self.folder, self.inbox)
        grammars = Grammars(Inbox(self.folder, "vocabulary", Vocabulary).receive)
        with waiting_for("the detokenizer process to load the tokenizer"):
            if isinstance(grammars.tokenizer, str):
                logger.warning("Structured output won't work with this tokenizer: %s", grammars.tokenizer)
        grammars.warm_up()
        self.workers.wait_until_ready()
        # Replacements must not settle for a CPU when a cluster has lost its GPUs.
        self.device = str(self.workers.ready.chosen_flags["device"])
        self.restart_seconds = _SLOWER_START * (time.monotonic() - launched) + self.config.step_timeout
        self.engine = Engine(self.config, self.workers, grammars)
        self.control, self.changes = self.engine.control, deque[ChangeRequest]()
        self.control.start_with(adapters, self.engine.scheduler, self.workers.apply)
        self.restarts_in_a_row = 0
        self.status = StatusReport(self.engine.scheduler, self.frontend, log=not self.config.shell)
        self.status.serving(self.workers)
        self.frontend.send(Ready(self.workers.capacity.max_seq_len))

    def run(self) -> None:
        while True:
            num_done = self.engine.num_steps_done
            try:
                self._turn(self.engine)
                if self.changes and not self.engine.scheduler.in_flight:
                    self._apply(self.changes[0])
            except EngineError as crash:
                self._recover(crash)
            if self.engine.num_steps_done > num_done:
                self.restarts_in_a_row = 0

    def _turn(self, engine: Engine) -> None:
        """Reads the inbox and steps the engine, until a result has come or no plan is in flight."""
        num_done, deadline = engine.num_steps_done, time.monotonic() + self.config.step_timeout
        while True:
            self._read_inbox()
            if engine is self.engine and self.changes and not engine.scheduler.in_flight:
                return
            events = engine.step()
            if engine is self.engine:  # and not a probe
                self.status.launched()
                self._send(events)
            if engine.num_steps_done > num_done or not engine.scheduler.in_flight:
                return
            # The time may have passed here, with the result waiting, as when the server was suspended.
            if time.monotonic() > deadline and not self.workers.wait(0):
                raise EngineError(f"a step took longer than --step-timeout {self.config.step_timeout:g}")

    def _apply(self, request: ChangeRequest) -> None:
        """Makes the oldest change, and answers it. Requests are queued and aborted meanwhile."""
        answer = Answer(request.id)
        try:
            self.control.apply(request.change, self.engine.scheduler, self._send_to_workers)
            answer.value = self.control.weight_version
        except RequestError as error:
            answer.refusal = Rejected.of(request.id, error)
        except EngineError as crash:
            answer.refusal = Rejected(
                request.id, f"the change was not made, because {crash}", None, transient=True
            )
            raise
        finally:
            self.changes.popleft()
            self.status.changed(self.control.outage)
            self.frontend.send(answer)

    def _send_to_workers(self, change: WorkerChange) -> Applied:
        return self.workers.apply(change, while_waiting=self._read_inbox)

    def _recover(self, crash: EngineError | StartupError) -> None:
        """Replaces the workers until they pass the probe. Raises EngineError after --max-restarts."""
        culprits = self.engine.crashed()
        self.status.changed(self.control.outage)
        if culprits:  # the restarts that it took to find one say nothing against the workers
            self.restarts_in_a_row = 0
        while self.restarts_in_a_row < self.config.max_restarts:
            self.restarts_in_a_row += 1
            logger.error("Replacing the workers, because %s", crash)
            self.status.recovering()
            while self.control.asleep and not self.changes:  # a trainer may be using the GPU until a wake
                self.inbox.poll(_POLL_SECONDS)
                self._read_inbox()
            try:
                self._replace_workers()
                self.control.restore(self._send_to_workers)
                self._probe()
                if self.control.asleep:
                    self._send_to_workers(Sleep(self.control.asleep))
            except (EngineError, StartupError) as error:
                crash = error
            else:
                logger.info("The workers are back")
                self.status.serving(self.workers)
                self._send(culprits)  # only now is it clear that the device is not at fault
                if culprits:
                    self.restarts_in_a_row = 0
                return
        count = self.restarts_in_a_row
        raise EngineError(f"{crash} (after {count} restarts in a row)" if count else str(crash))

    def _replace_workers(self) -> None:
        """Starts new workers, with a pool of the same size. Requests are queued and aborted meanwhile."""
        capacity, deadline = self.engine.scheduler.capacity, time.monotonic() + self.restart_seconds
        config = dataclasses.replace(with_pools_of(capacity, self.config), device=self.device)
        self.workers.close()
        checkpoint = self.control.checkpoint_to_restore() or self.checkpoint
        self.status.changed(self.control.outage)
        self.engine.executor = self.workers = WorkerGroup(config, checkpoint, self.folder, self.inbox)
        while not self.workers.wait(_POLL_SECONDS):
            self._read_inbox()
            if time.monotonic() > deadline:
                raise EngineError(f"the new workers were not ready within {self.restart_seconds:.0f} s")
        self.workers.wait_until_ready()

    def _probe(self) -> None:
        """Runs a short request of our own on new workers. Raises EngineError if they fail even on that."""
        probe = Engine(self.config, self.workers)
        prompt = [0] * min(_PROBE_TOKENS, self.workers.capacity.max_seq_len - 1)
        params = no_output() if self.checkpoint.spec.pooling else SamplingParams(max_tokens=_PROBE_TOKENS)
        probe.accept([Request(0, prompt, params, 0, frozenset())])
        while not probe.is_idle:
            self._turn(probe)

    def _read_inbox(self) -> None:
        arrived: list[SchedulerCommand] = []
        while len(arrived) < _MESSAGES_PER_STEP and self.inbox.poll():
            for message in self.inbox.receive():
                if isinstance(message, ChangeRequest):
                    self.changes.append(message)
                else:
                    arrived += message.requests() if isinstance(message, Choices) else [message]
        self._send(self.engine.accept(arrived))
        outage = self.control.outage
        is_waiting = self.control.is_paused or bool(self.control.asleep or self.changes)
        self.engine.is_held = is_waiting or bool(outage)
        if outage and not is_waiting:
            ids = [sequence.request.id for sequence in self.engine.scheduler.waiting]
            self.engine.accept(map(Abort, ids))
            self._send([Failed(id, outage, transient=True) for id in ids])
        for command in arrived:
            if isinstance(command, FlushCache):
                self.frontend.send(Answer(command.id))
        self.status.tick()

    def _send(self, events: list[SchedulerEvent]) -> None:
        if events:
            self.detokenizer.send(events)


if __name__ == "__main__":
    run_as_child(lambda args: SchedulerProcess(args).run())
