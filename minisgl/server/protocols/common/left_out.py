"""Warns of what requests ask for and the server leaves out by a documented rule, such as hosted tools."""

import functools
import logging
from collections.abc import Callable

logger = logging.getLogger(__name__)


def left_out_logger() -> Callable[[str], None]:
    """Return a function that warns once of each thing, since an agent repeats its tools in every request."""

    @functools.cache
    def warn(what: str) -> None:
        logger.warning("Requests ask for %s, which this server leaves out", what)

    return warn
