"""Plants a fault in a server's workers, without a hook in the product."""

import textwrap

from tests.servers import Server

_PATCH = """
import sys
if sys.orig_argv[-1] == "worker":
    import os, time, torch
    from minisgl.worker.worker import Worker
    submit = Worker.submit
    def once(name):
        try:
            os.mkdir(os.path.join({folder!r}, name))
        except FileExistsError:
            return False
        return True
    def faulty_submit(worker, plan):
        rank = worker.group.rank
        if plan.page_writes or not plan.joins:  # not in the warm-up
{fault}
        submit(worker, plan)
    Worker.submit = faulty_submit
"""


def faulty_server(model, folder, fault, *flags):
    """`fault` is code that runs before each step, and sees `worker`, `plan`, `rank` and `once(name)`."""
    patch = _PATCH.format(folder=str(folder), fault=textwrap.indent(textwrap.dedent(fault), " " * 12))
    (folder / "sitecustomize.py").write_text(patch)
    server = Server(model, *flags)
    server.env["PYTHONPATH"] += f":{folder}"
    return server
