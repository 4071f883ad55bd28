"""Log lines and progress bars, all on standard error."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def start_logging() -> None:
    """For our own processes. A program that uses `LLM` sets up its logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("minisgl")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """A live bar on a terminal, and an update every few seconds in a log file."""
    silenced = not logging.getLogger("minisgl").isEnabledFor(logging.WARNING)
    return tqdm(items, desc=label, mininterval=0.1 if sys.stderr.isatty() else 5, disable=silenced)
