"""The plain data that crosses a seam between packages or processes."""

from minisgl.core.errors import EngineError, RequestError, StartupError
from minisgl.core.sampling_params import SamplingParams

__all__ = ["EngineError", "RequestError", "SamplingParams", "StartupError"]
