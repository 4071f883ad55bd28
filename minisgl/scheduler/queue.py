"""The order in which waiting sequences get a slot."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

from minisgl.core.cdiv import cdiv
from minisgl.scheduler.sequence import Sequence

_TURN = 8  # sequences that a client may start before the next client's turn
_FAIR_SHARES = 8  # a client with more than 1/8 of the slots yields to the others
_MAX_CONTENDERS = 256  # so that a step's cost does not grow with the queue


class WaitingQueue:
    """First come, first served, but clients take turns, so that a batch of many prompts holds nobody up.

    A client is one HTTP request, with all its prompts and choices. Preempted sequences go before all others.
    """

    def __init__(self, num_slots: int) -> None:
        self.preempted: OrderedDict[int, Sequence] = OrderedDict()
        self.num_running = Counter[int]()  # by client
        self._fair_share = cdiv(num_slots, _FAIR_SHARES)
        self._by_id: dict[int, Sequence] = {}
        self._clients = OrderedDict[int, OrderedDict[int, Sequence]]()  # in the order of their turns

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._by_id.values())

    def append(self, sequence: Sequence) -> None:
        request = sequence.request
        queue = self._clients.setdefault(request.client, OrderedDict())
        self._by_id[request.id] = queue[request.id] = sequence

    def put_first(self, sequence: Sequence, of_its_client: bool = False) -> None:
        request = sequence.request
        queue = self._clients.setdefault(request.client, OrderedDict()) if of_its_client else self.preempted
        self._by_id[request.id] = queue[request.id] = sequence
        queue.move_to_end(request.id, last=False)

    def remove(self, request_id: int) -> Sequence | None:
        sequence = self._by_id.pop(request_id, None)
        if sequence and not self.preempted.pop(request_id, None):
            del self._clients[client := sequence.request.client][request_id]
            if not self._clients[client]:
                del self._clients[client]
        return sequence

    def first(self) -> Sequence | None:
        if len(self._by_id) < 2:
            return next(iter(self), None)
        return next(self.contenders(), None) or next(self._heads(), None)

    def contenders(self) -> Iterator[Sequence]:
        """Those that may start next: the preempted, or else the next of each client below its share."""
        below_share = (
            one for one in self._heads() if self.num_running[one.request.client] < self._fair_share
        )
        return itertools.islice(self.preempted.values() or below_share, _MAX_CONTENDERS)

    def started(self, sequence: Sequence) -> None:
        """Call this when a sequence has got a slot, and `stopped` when it leaves it."""
        self.remove(sequence.request.id)
        self.num_running[client := sequence.request.client] += 1
        if client in self._clients and (sequence.request.id - client) % _TURN == _TURN - 1:
            self._clients.move_to_end(client)

    def stopped(self, sequence: Sequence) -> None:
        self.num_running[client := sequence.request.client] -= 1
        if not self.num_running[client]:
            del self.num_running[client]

    def client_to_yield(self, waiting: Sequence) -> int | None:
        """A client with more than its fair share of the slots, if that of `waiting` has less."""
        if self.num_running[waiting.request.client] >= self._fair_share or self.preempted:
            return None
        largest = max(self.num_running, key=self.num_running.__getitem__, default=0)
        return largest if self.num_running[largest] > self._fair_share else None

    def _heads(self) -> Iterator[Sequence]:
        """Each client's next sequence."""
        return (next(iter(queue.values())) for queue in self._clients.values())
