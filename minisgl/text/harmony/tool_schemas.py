"""Fits a tool's schema to gpt-oss's chat template, which writes it as a TypeScript type.

The template knows only plain types and string enums. It shows `anyOf` and `$ref` as `any`, leaves out bounds
and nested descriptions, and fails on some defaults. So it gets only the keywords that it shows, and the
others are added to the description as JSON.
"""

import json
from typing import Any

from minisgl.core.tools import Tool

_SCALARS = ("string", "number", "integer", "boolean")
_ANNOTATIONS = ("title", "$schema")  # generators put them everywhere, and they say nothing new

Schema = dict[str, Any]


def fitted_tool(tool: Tool) -> Tool:
    rest = _informative(tool.parameters)
    rest.pop("type", None)
    shown: Schema = {"type": "object", "properties": {}}
    if isinstance(rest.get("properties"), dict):
        shown["properties"] = {name: _parameter(one) for name, one in rest.pop("properties").items()}
    if _are_names_in(rest.get("required"), shown["properties"]):
        shown["required"] = rest.pop("required")
    return Tool(tool.name, _described(tool.description, rest), shown)


def _parameter(schema: Any) -> Schema:
    shown, rest = _split(schema)
    # Beside an enum, the template takes only a string as the default.
    if "default" in rest and ("enum" not in shown or isinstance(rest["default"], str)):
        shown["default"] = rest.pop("default")
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    return shown | {"description": _described(description, rest)}


def _split(schema: Any) -> tuple[Schema, Schema]:
    """Divide a schema into the keywords that the template shows at any depth, and the rest."""
    if not isinstance(schema, dict):
        return {}, {"not": {}} if schema is False else {}
    shown: Schema = {}
    rest = _informative(schema)
    if "type" not in rest and (kinds := _plain_union(rest.get("anyOf"))):
        rest["type"] = kinds
        del rest["anyOf"]
    if kind := rest.pop("type", None):
        shown["type"] = kind
    match kind, rest:
        case "string", {"enum": [_, *_] as values} if all(isinstance(one, str) for one in values):
            shown["enum"] = rest.pop("enum")
        case "array", {"items": {"type": inner} as items} if inner in _SCALARS:
            shown["items"] = {"type": inner}
            if _informative(items) == shown["items"]:
                del rest["items"]
        case "object", {"properties": dict(properties)}:
            parts = {name: _split(one) for name, one in properties.items()}
            if not any(left_out for _, left_out in parts.values()):
                shown["properties"] = {name: part for name, (part, _) in parts.items()}
                del rest["properties"]
                if _are_names_in(rest.get("required"), properties):
                    shown["required"] = rest.pop("required")
    return shown, rest


def _informative(schema: Schema) -> Schema:
    return {
        key: value
        for key, value in schema.items()
        if key not in _ANNOTATIONS
        and (value is not None or key in ("default", "const"))
        and not (key == "additionalProperties" and value is False)  # as a TypeScript type is read anyway
    }


def _plain_union(branches: Any) -> list[str]:
    """The types of an `anyOf` whose branches say nothing else, as Pydantic writes an optional value."""
    if not isinstance(branches, list):
        return []
    kinds = [kind for one in branches for kind in (*_SCALARS, "null") if one == {"type": kind}]
    return kinds if len(kinds) == len(branches) else []


def _are_names_in(names: Any, properties: Schema) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) and name in properties for name in names)


def _described(description: str, rest: Schema) -> str:
    """The template opens a comment before the first line only."""
    note = rest and "JSON Schema: " + json.dumps(rest, ensure_ascii=False, separators=(",", ":"))
    return "\n// ".join(filter(None, [description, note or ""]))
