"""Starts a tokenizer or detokenizer process, without torch."""

import os
import sys

from minisgl.child import ChildArgs, run_as_child


def _main(args: ChildArgs) -> None:
    # transformers imports torch if it can find it, which costs seconds and 200 MB. Tokenizers don't use it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing
    # Imported late: it takes seconds, in which the parent's death must already be noticed.
    from minisgl.text.process import main

    main(args)


if __name__ == "__main__":
    run_as_child(_main)
