"""Starts a tokenizer or detokenizer process, without torch."""

import os
import sys

if __name__ == "__main__":
    # transformers imports torch if it can find it, which costs seconds and 200 MB. Tokenizers don't use it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing

    from minisgl.child import run_as_child
    from minisgl.text.process import main

    run_as_child(main)
