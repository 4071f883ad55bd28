"""The worker process: plans in, results out."""

import gc

from minisgl.child import Orders, run_as_child
from minisgl.core.plan import StepPlan
from minisgl.transport import Inbox, Outbox
from minisgl.worker.worker import Worker


def main(orders: Orders) -> None:
    plans = Inbox(orders.socket_folder, f"worker-{orders.index}", StepPlan)
    results = Outbox(orders.socket_folder, "results")
    worker = Worker(orders.config, orders.checkpoint)
    gc.freeze()  # a collection that walked all of torch would stall a step
    results.send(worker.capacity)
    while True:
        # While the device is busy this spins, because either a plan or a result may come first.
        if worker.has_result():
            results.send(worker.collect())
        elif not worker.in_flight or plans.poll():
            worker.submit(plans.receive())


if __name__ == "__main__":
    run_as_child(main)
