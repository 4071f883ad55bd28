"""Applies changes to the workers, and remembers them: new workers get the same, or nothing is served."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from minisgl.checkpoint.identity import check_unchanged
from minisgl.core import EngineError, RequestError, StartupError
from minisgl.core.changes import (
    Adapter,
    Applied,
    Change,
    Continue,
    JoinTrainer,
    LeaveTrainers,
    LoadAdapter,
    LoadCheckpoint,
    MemoryPart,
    Pause,
    ReceiveTensors,
    SetAdapters,
    Sleep,
    UnloadAdapter,
    UpdateWeights,
    Wake,
    WorkerChange,
)
from minisgl.core.messages import Rejected, Request, SchedulerEvent, TokenOutput
from minisgl.core.model_spec import Checkpoint
from minisgl.scheduler.scheduler import Scheduler

Send = Callable[[WorkerChange], Applied]

_ALL = "*"  # in place of tensors' names: only a whole checkpoint can repair it


class Control:
    def __init__(self) -> None:
        self._checkpoint: Checkpoint | None = None  # the last that replaced the weights, for new workers
        self.weight_version, self.is_paused = "0", False
        self.asleep = frozenset[MemoryPart]()  # what any worker may have released
        self._digests: dict[str, str] = {}  # by the adapters' names
        self._adapters: dict[str, Adapter] = {}  # by digest: those, and unloaded ones that requests still use
        self._unsaved: set[str] = set()  # tensors that have changed since a checkpoint was loaded
        self._stale: set[str] = set()  # tensors that the workers hold in another version than they should
        self._cause, self._num_updates = "", 0

    @property
    def outage(self) -> str:
        """Why nothing can be served until the weights are updated, or else ""."""
        if not self._stale:
            return ""
        again = f", or send {len(self._stale)} tensors again, such as {min(self._stale)}"
        return f"{self._cause}; update the weights from a folder{'' if _ALL in self._stale else again}"

    def resolve_adapter(self, request: Request) -> Request | Rejected:
        """Replaces the adapter's name by its digest. Rejects an unknown one, and any request in an outage."""
        if self._stale:
            return Rejected(request.id, self.outage, None, transient=True)
        if not request.adapter:
            return request
        if digest := self._digests.get(request.adapter):
            return replace(request, adapter=digest)
        return Rejected(request.id, f"no adapter {request.adapter!r} is loaded", "lora")

    def add_version(self, events: Iterable[SchedulerEvent]) -> None:
        """Marks each output with the version of the weights."""
        if self.weight_version != "0":  # which is the default
            for event in events:
                if isinstance(event, TokenOutput):
                    event.weight_version = self.weight_version

    def apply(self, change: Change, scheduler: Scheduler, send: Send) -> None:
        """Call this with no plan in flight.

        Raises RequestError if the change is refused or fails half-way, and EngineError if a worker has died.
        """
        match change:
            case LoadAdapter(name, adapter, replaces):
                if not scheduler.capacity.max_adapters:
                    raise RequestError("adapters need --enable-lora")
                if name in self._digests and not replaces:
                    raise RequestError(
                        f"an adapter {name!r} is loaded already; see load_inplace", "lora_name"
                    )
                self._set_adapters(self._digests | {name: adapter.digest}, [adapter], scheduler, send)
            case UnloadAdapter(name):
                if name not in self._digests:
                    raise RequestError(f"no adapter {name!r} is loaded", "lora_name")
                others = {one: digest for one, digest in self._digests.items() if one != name}
                self._set_adapters(others, [], scheduler, send)
            case UpdateWeights():
                self._update(change, scheduler, send)
            case JoinTrainer():
                if error := send(change).error:
                    raise RequestError(f"the workers could not join the group: {error}")
            case LeaveTrainers():
                send(change)
            case Pause() | Continue():
                self.is_paused = isinstance(change, Pause)
                if isinstance(change, Pause) and change.preempts:
                    scheduler.reset()
            case Sleep(parts):
                scheduler.reset()
                self.asleep |= parts
                if error := send(change).error:
                    raise RequestError(f"not all memory is released, and the engine must be woken: {error}")
            case Wake(parts):
                if error := send(change).error:
                    raise RequestError(f"the engine is still asleep: {error}")
                self.asleep -= parts

    def start_with(self, adapters: list[LoadAdapter], scheduler: Scheduler, send: Send) -> None:
        """Loads those of --lora-modules. Raises StartupError."""
        for one in adapters:
            try:
                self.apply(one, scheduler, send)
            except RequestError as error:
                raise StartupError(f"--lora-modules {one.name}: {error}") from None

    def crashed(self) -> None:
        """Call this when the workers have died."""
        self._stale = set(self._unsaved)
        self._cause = "the workers were restarted, and the weights that a trainer had sent are lost"

    def checkpoint_to_restore(self) -> Checkpoint | None:
        """The newest folder, unless it has changed since. Then nothing is served until another has come."""
        if self._checkpoint:
            try:
                check_unchanged(self._checkpoint)
            except StartupError:
                self._cause = (
                    f"the workers were restarted, and {self._checkpoint.folder} has changed since its update"
                )
                self._checkpoint, self._unsaved, self._stale = None, {_ALL}, {_ALL}
        return self._checkpoint

    def restore(self, send: Send) -> None:
        """Gives new workers the adapters. Raises EngineError."""
        if self._adapters and (error := send(SetAdapters([], list(self._adapters.values()))).error):
            raise EngineError(f"the adapters could not be loaded again: {error}")

    def _set_adapters(
        self, digests: dict[str, str], new: list[Adapter], scheduler: Scheduler, send: Send
    ) -> None:
        sequences = [*scheduler.waiting, *(lease.sequence for lease in scheduler.running.values())]
        # The old names serve until the workers have answered, so their adapters are kept too.
        wanted = {*digests.values(), *self._digests.values(), *(one.request.adapter for one in sequences)}
        kept = {digest: adapter for digest, adapter in self._adapters.items() if digest in wanted}
        if error := send(SetAdapters(list(kept), [one for one in new if one.digest not in kept])).error:
            raise RequestError(f"the adapter is refused: {error}", "lora_path")
        self._digests, self._adapters = digests, kept | {one.digest: one for one in new}

    def _update(self, update: UpdateWeights, scheduler: Scheduler, send: Send) -> None:
        source = update.source
        if "weights" in self.asleep:
            message = 'the weights are asleep; wake them first, as with the tags ["weights"]'
            if isinstance(source, ReceiveTensors):
                send(LeaveTrainers())
                message += ", and open the group again"
            raise RequestError(message)
        names = {_ALL} if isinstance(source, LoadCheckpoint) else set(source.names)
        scheduler.reset()  # no KV of the old weights may be used again
        try:
            applied = send(source)
        except KeyboardInterrupt:
            self._stopped_half_way(names, "it was interrupted")
            raise
        if applied.is_partial:
            self._stopped_half_way(names, applied.error)
            raise RequestError(self.outage)
        if applied.error:
            raise RequestError(f"the weights are refused, and the model is unchanged: {applied.error}")
        if isinstance(source, LoadCheckpoint):
            self._checkpoint, self._unsaved, self._stale = source.checkpoint, set(), set()
        else:
            self._unsaved, self._stale = self._unsaved | names, self._stale - names
        self._num_updates += 1
        self.weight_version = str(self._num_updates) if update.version is None else update.version

    def _stopped_half_way(self, names: set[str], reason: str) -> None:
        self._stale = self._stale | names
        self._cause = f"an update of the weights has failed half-way: {reason}"
