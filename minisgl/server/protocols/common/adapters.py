"""Finds the LoRA adapter that a request asks for, by `model` or by `lora_path`."""

from typing import Any

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from minisgl.core import RequestError
from minisgl.core.messages import Submission
from minisgl.server.engine_client.client import EngineClient


def chosen_adapter(client: EngineClient, fields: dict[str, Any]) -> str:
    """Returns its name, or "" for the base model. `fields` is the body as it was sent."""
    by_path, model, config = fields.get("lora_path"), fields.get("model"), client.config
    if by_path not in (None, "", []):
        if not config.enable_lora:
            raise RequestError("lora_path needs a server with --enable-lora", "lora_path")
        if not isinstance(by_path, str):
            raise RequestError("lora_path must be an adapter's name", "lora_path")
    if not config.enable_lora:
        return ""  # any `model` will do
    bases = (*config.model_names, config.model_path)
    names = [by_path] if by_path else []
    if model not in (None, "", *bases):
        base, _, suffix = str(model).rpartition(":")  # SGLang's BASE:ADAPTER
        names.append(suffix if base in bases and str(model) not in client.adapters else str(model))
    for name in names:
        if name not in client.adapters:
            raise HTTPException(404, f"no model or adapter is called {name!r:.200}; see /v1/models")
    if len(set(names)) > 1:
        raise RequestError("model and lora_path name different adapters", "lora_path")
    return names[0] if names else ""


def with_adapter(submissions: list[Submission], adapter: str) -> list[Submission]:
    return [replace(one, adapter=adapter) for one in submissions] if adapter else submissions
