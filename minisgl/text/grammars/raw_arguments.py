"""Writes the Lark rules for a tool's arguments where strings are raw text: Gemma 4's and DeepSeek V3.2's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from llguidance import regex_to_lark

from minisgl.text.formats import Tags
from minisgl.text.grammars.schema_cases import (
    Case,
    SchemaCases,
    all_of,
    constants_of,
    counts_of,
    required_of,
    schemas_of_item,
    schemas_of_property,
    type_of,
    types_of,
)
from minisgl.text.grammars.schema_patterns import whole_text_pattern
from minisgl.text.grammars.terms import ANY_TEXT, Markers, json_term, quoted

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_OCTET = "(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_FORMATS = MappingProxyType(
    {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    }
)
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const")
_OF_CONTAINERS = (
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
)
_NOT_IN_KEY = ":,{}[]<\"'"
_FREE_KEY = r"""/[^\s:,{}\[\]<"']+( [^\s:,{}\[\]<"']+)*/"""


class RawArguments(ABC):
    """The rules for one tool. A method that returns a term returns None if no value fits."""

    separator: str  # between two properties

    def __init__(self, cases: SchemaCases, markers: Markers, name: str) -> None:
        self.cases, self.markers, self.name = cases, markers, name
        self.rules: list[str] = []

    def write(self) -> list[str]:
        """Return the rules, of which the last is `name`. Raises RequestError."""
        try:
            cases = [
                case for case in self.cases.of([self.cases.definitions[0]]) if "object" in types_of(case)
            ]
            if any(constants_of(case) is not None for case in cases):
                self.cases.relax("a constant for all the arguments")
            term = _either(map(self._object, cases))
        except RecursionError:
            raise self.cases.error("is nested too deeply to be enforced") from None
        if term is None:
            raise self.cases.error("allows no arguments at all")
        return [*self.rules, f"{self.name}: {term}"]

    @abstractmethod
    def _object(self, case: Case) -> str | None: ...

    @abstractmethod
    def _property(self, key: str | list[str], schemas: list[Any]) -> str | None:
        """The term for a property with this key or, given a list, with any key but these."""

    def _properties(self, case: Case, names: list[str]) -> str | None:
        """The term for an object's properties: those in `names` in that order, and then any others."""
        required = set(required_of(case))
        if any(all_of(case, "patternProperties")):
            self.cases.relax("patternProperties or propertyNames")
        fewest, most = counts_of(case, "minProperties", "maxProperties")
        if fewest > max(1, len(required)) or most is not None:
            self.cases.relax("minProperties or maxProperties")
        # Built from the end. `rest` is what may follow a property, and `starts` has each way to begin.
        rest, starts = "", []
        if other := self._property(names, schemas_of_property(case, None)):
            rest = self._rule(f"({self.separator} {other})*")
            starts = [f"{other} {rest}"]
        for name in reversed(names):
            if term := self._property(name, schemas_of_property(case, name)):
                starts = [f"{term} {rest}", *([] if name in required else starts)]
                rest = self._rule(f"({self.separator} {term}){'' if name in required else '?'} {rest}")
            elif name in required:
                return None
        body = _either(starts)
        return body if required or fewest else f"{body}?" if body else '""'

    def _string(self, case: Case, closing: str) -> str | None:
        """The term for a string's raw text and the marker that ends it."""
        fewest, most = counts_of(case, "minLength", "maxLength")
        if most is not None and most < fewest:
            return None
        patterns = (
            [f"(?s:.{{{fewest},{'' if most is None else most}}})"] if fewest or most is not None else []
        )
        for keyword, translate in (("pattern", whole_text_pattern), ("format", _FORMATS.get)):
            for given in all_of(case, keyword):
                if pattern := translate(str(given)):
                    patterns.append(pattern)
                else:
                    self.cases.relax(f"the {keyword} {given!r:.60}")
        terms = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
        if (constants := constants_of(case)) is not None:
            terms.append(f"({' | '.join(quoted(one) for one in constants if isinstance(one, str))})")
        return self._raw(" & ".join(terms) or ANY_TEXT, closing)

    def _raw(self, allowed: str, closing: str) -> str:
        self.rules.append(self.markers.raw_text(name := self._new_name(), allowed, closing))
        return name

    def _rule(self, term: str) -> str:
        self.rules.append(f"{(name := self._new_name())}: {term}")
        return name

    def _new_name(self) -> str:
        return f"{self.name}_{len(self.rules)}"


class GemmaRules(RawArguments):
    """`{a:<|"|>x<|"|>,b:[1,{c:true}]}`, with keys in alphabetical order as in the model's template."""

    separator = '","'

    def __init__(self, cases: SchemaCases, markers: Markers, name: str, quote: str) -> None:
        super().__init__(cases, markers, name)
        self.quote = quote
        self.known: dict[frozenset[int], str | None] = {}  # the rule for each set of schemas

    def _value(self, schemas: list[Any]) -> str | None:
        schemas = [schema for schema in schemas if schema is not True]
        if (key := frozenset(map(id, schemas))) not in self.known:
            self.known[key] = name = f"{self.name}_value_{len(self.known)}"  # first, as it may hold itself
            if term := _either(term for case in self.cases.of(schemas) for term in self._terms(case)):
                self.rules.append(f"{name}: {term}")
            else:
                self.known[key] = None
        return self.known[key]

    def _terms(self, case: Case) -> Iterable[str | None]:
        types, constants = types_of(case), constants_of(case)
        if "string" in types and (text := self._string(case, self.quote)):
            yield f"{self.markers.term(self.quote)} {text}"
        if types & {"integer", "number"}:
            parts = [{key: part[key] for key in _OF_NUMBERS if key in part} for part in case]
            kind = {"type": "number" if "number" in types else "integer"}
            yield self._rule(json_term({"allOf": [kind, *filter(None, parts)]}, self.cases.strict))
        if constants is not None:
            if types & {"array", "object"} and any(all_of(case, key) for key in _OF_CONTAINERS):
                self.cases.relax("a constant array or object beside other keywords")
            rest = types - {"string", "integer", "number"}
            yield from (self._constant(value) for value in constants if type_of(value) in rest)
            return
        yield from ['"null"'] * ("null" in types) + ['"true"', '"false"'] * ("boolean" in types)
        yield self._array(case) if "array" in types else None
        yield self._object(case) if "object" in types else None

    def _object(self, case: Case) -> str | None:
        body = self._properties(case, sorted(_names(case), key=str.lower))
        return body and f'"{{" {body} "}}"'

    def _property(self, key: str | list[str], schemas: list[Any]) -> str | None:
        if not (value := self._value(schemas)):
            return None
        if isinstance(key, str):
            return f"{self._key(key)} {value}"
        name = self._new_name().upper()
        self.rules.append(f'{name}: ({_FREE_KEY}{_none_of(key)}) ":"')
        return f"{name} {value}"

    def _key(self, key: str) -> str:
        if key and key == key.strip() and key.isprintable() and not set(key) & set(_NOT_IN_KEY):
            return quoted(key + ":")
        return f'{self._constant(key)} ":"'

    def _array(self, case: Case) -> str | None:
        fewest, most = counts_of(case, "minItems", "maxItems")
        lists = [
            one for key in ("prefixItems", "items") for one in all_of(case, key) if isinstance(one, list)
        ]
        count = max([1, *map(len, lists)])  # of the items that get a term each; the others share one
        items = [self._value(schemas_of_item(case, index)) for index in range(count + 1)]
        if None in items:
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and most < fewest:
            return None
        body = ""
        if most is None or most > count:
            body = f'("," {items[count]}){{{max(0, fewest - count)},{"" if most is None else most - count}}}'
        for index in reversed(range(count if most is None else min(count, most))):
            comma = '","' if index else ""
            body = self._rule(f"({comma} {items[index]} {body}){'?' if index >= fewest else ''}")
        return f'"[" {body} "]"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.markers.term(self.quote)} {self._raw(quoted(value), self.quote)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower))
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return quoted(json.dumps(value))


class TypedTagRules(RawArguments):
    """A line of tags for each parameter, around a string's raw text or any other value's JSON."""

    separator = r'"\n"'

    def __init__(self, cases: SchemaCases, markers: Markers, name: str, tags: Tags) -> None:
        super().__init__(cases, markers, name)
        self.tags = tags

    def _object(self, case: Case) -> str | None:
        return self._properties(case, _names(case))

    def _property(self, key: str | list[str], schemas: list[Any]) -> str | None:
        cases, closing = self.cases.of(schemas), self.tags.value[1]
        values = []
        if text := _either(self._string(case, closing) for case in cases if "string" in types_of(case)):
            values.append(rf'"true\">" {text}')
        if any(types_of(case) - {"string"} for case in cases):
            parts = [one for one in schemas if one is not True] or [{}]
            schema = dict(parts[0]) if len(parts) == 1 else {"allOf": parts}
            if "$ref" in json.dumps(schema):
                schema["$defs"] = self.cases.definitions
            values.append(
                rf'"false\">" {self._rule(json_term(schema, self.cases.strict))} {self.markers.term(closing)}'
            )
        if not values:
            return None
        before, after = self.tags.key
        name = self._new_name().upper()
        allowed = quoted(key) if isinstance(key, str) else f"({_FREE_KEY}{_none_of(key)})"
        self.rules.append(f"{name}: {allowed} {quoted(after)}")
        return self._rule(f"{self.markers.term(before)} {name} {_either(values)}")


def _names(case: Case) -> list[str]:
    listed = (name for properties in all_of(case, "properties") for name in properties)
    return list(dict.fromkeys([*listed, *required_of(case)]))


def _either(terms: Iterable[str | None]) -> str | None:
    return f"({joined})" if (joined := " | ".join(filter(None, terms))) else None


def _none_of(names: list[str]) -> str:
    return f" & ~{_either(map(quoted, names))}" if names else ""
