"""The scheduler process: requests in, tokens out."""

from minisgl.child import Orders, run_as_child
from minisgl.core.messages import Abort, Ready, Request
from minisgl.engine.engine import Engine
from minisgl.engine.remote import RemoteExecutor
from minisgl.engine.status import StatusLog
from minisgl.transport import Inbox, Outbox

_IDLE_POLL_SECONDS = 1
_MESSAGES_PER_STEP = 256  # so that a flood of requests can't hold up the running streams


def main(orders: Orders) -> None:
    folder = orders.socket_folder
    inbox = Inbox(folder, "scheduler", list[Request | Abort])
    detokenizer, frontend = Outbox(folder, "detokenizer"), Outbox(folder, "frontend")
    engine = Engine(orders.config, RemoteExecutor(folder))
    status = StatusLog(engine.scheduler)
    frontend.send(Ready(engine.scheduler.capacity.max_seq_len))
    while True:
        arrived: list[Request | Abort] = []
        wait = _IDLE_POLL_SECONDS if engine.scheduler.is_idle else 0
        while len(arrived) < _MESSAGES_PER_STEP and inbox.poll(0 if arrived else wait):
            arrived += inbox.receive()
        if events := engine.accept(arrived):
            detokenizer.send(events)
        if events := engine.step():
            detokenizer.send(events)
        if not orders.config.shell:
            status.tick()


if __name__ == "__main__":
    run_as_child(main)
