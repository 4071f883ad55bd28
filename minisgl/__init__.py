"""An LLM inference server. `LLM` is the same engine as a Python object."""

from typing import TYPE_CHECKING

from minisgl.core import EngineError, RequestError, SamplingParams, StartupError

if TYPE_CHECKING:
    from minisgl.llm import LLM

__all__ = ["LLM", "EngineError", "RequestError", "SamplingParams", "StartupError"]


def __getattr__(name: str) -> type["LLM"]:
    # LLM brings torch and transformers, which most of the server's processes never need.
    if name == "LLM":
        from minisgl.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
