"""Drives the engine's loop for `LLM`: some requests in, and all their completions out."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from minisgl.core.completion import Completion
from minisgl.core.messages import Abort, Accepted, Failed, Rejected, Request
from minisgl.engine.engine import Engine
from minisgl.text.detokenizer import Detokenizer

_NEVER = 2**31 - 1


def complete(
    engine: Engine, detokenizer: Detokenizer, requests: list[Request], use_tqdm: bool | None
) -> list[Completion] | Rejected:
    """Runs until the engine is idle. If it rejects one of the requests, the others are aborted."""
    if engine.control.asleep:
        return Rejected(0, "this LLM is asleep; call wake_up", None, transient=True)
    completions = {request.id: Completion() for request in requests}
    inbox: list[Request | Abort] = [*requests]
    rejected = None
    with _progress_bar(len(requests), use_tqdm) as count_one, _without_full_collections():
        while inbox or not engine.is_idle:
            events, aborts = detokenizer.convert(engine.accept(inbox) if inbox else engine.step())
            inbox = [*aborts]
            for event in events:
                completion = completions[event.id]
                if isinstance(event, Rejected):
                    if not rejected:
                        rejected, inbox = event, [Abort(id) for id in completions]
                elif isinstance(event, Accepted):
                    completion.num_prompt_tokens = event.num_prompt_tokens
                elif isinstance(event, Failed):
                    completion.finish_reason, completion.error = "abort", event.message
                    count_one()
                else:
                    completion.add(event)
                    if event.finish_reason:
                        count_one()
    return rejected or list(completions.values())


@contextmanager
def _progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[], object]]:
    """Yields a function that counts a finished request. By default only a terminal gets a bar, after 2 s."""
    if not (sys.stderr and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda: None  # even a disabled bar adds to a short call's latency
        return
    with tqdm(total=total, desc="Generating", unit="request", delay=0 if wanted else 2) as bar:
        yield bar.update


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Suspends full garbage collections, which walk all of torch's objects and leave the GPU idle."""
    young, middle, full = gc.get_threshold()
    if full == _NEVER:  # another thread's LLM has the caller's value, and may restore it at any moment
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, full)
