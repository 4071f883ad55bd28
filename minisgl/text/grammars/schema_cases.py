"""Takes a JSON schema apart for the grammars of arguments that are not JSON, which llguidance can't write.

A schema becomes its cases, of which a value must fit one. A case is a list of parts that it must all fit, and
in which `$ref`, `allOf`, `anyOf` and `oneOf` have already been followed.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from minisgl.core import RequestError
from minisgl.text.grammars.schema_recursion import REFERENCE_PREFIX

Case = list[dict[str, Any]]

_TYPES = {str: "string", type(None): "null", bool: "boolean", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPES.values(), "integer", "number"})
_MAX_STEPS = 200_000  # unions inside intersections multiply


class SchemaCases:
    def __init__(self, schema: dict[str, Any], strict: bool, subject: str) -> None:
        """`schema` is from `enforceable`, and `subject` starts an error's message."""
        self.definitions, self.strict, self.subject = schema["$defs"], strict, subject
        self.steps_left = _MAX_STEPS

    def of(self, schemas: list[Any]) -> list[Case]:
        """Return the cases of a value that must fit all these schemas."""
        return list(self._expand(schemas, [], [], self.strict))

    def relax(self, what: str) -> None:
        """Note that a keyword can't be enforced, which is an error if the tool is strict."""
        if self.strict:
            raise self.error(
                f"is strict, but {what} can't be enforced in this model's calls; remove it, or unset strict"
            )

    def error(self, problem: str) -> RequestError:
        return RequestError(f"{self.subject} {problem}", "tools")

    def _expand(self, schemas: list[Any], case: Case, unions: list[Any], checks: bool) -> Iterator[Case]:
        waiting, case, unions = list(schemas), list(case), list(unions)
        self._spend(1 + len(case))
        while waiting:
            if (part := waiting.pop()) is False:
                return
            self._spend(1)
            if not isinstance(part, dict) or any(part is known for known in case):
                continue
            case.append(part)
            if "$ref" in part:
                waiting.append(self.definitions[int(part["$ref"].removeprefix(REFERENCE_PREFIX))])
            waiting += part.get("allOf", ())
            unions += [(key, part[key]) for key in ("anyOf", "oneOf") if key in part]
        if not unions:
            yield case
            return
        key, branches = unions.pop()
        if key == "oneOf" and checks:
            alone = [list(self._expand([branch], case, [], False)) for branch in branches]
            pairs = (pair for two in itertools.combinations(alone, 2) for pair in itertools.product(*two))
            if not all(self._exclude_each_other(*pair) for pair in pairs):
                self.relax("a oneOf whose branches may overlap")
        for branch in branches:
            yield from self._expand([branch], case, unions, checks)

    def _exclude_each_other(self, one: Case, other: Case) -> bool:
        """Whether two cases differ in type or constants, or in those of a required property."""
        self._spend(1)
        if _is_empty(both := one + other):
            return True
        return types_of(both) == {"object"} and any(
            all(map(_is_empty, self._expand(schemas_of_property(both, name), [], [], False)))
            for name in required_of(both)
        )

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise self.error("has too many combinations of subschemas to be enforced")


def type_of(value: Any) -> str:
    return _TYPES.get(type(value)) or ("number" if value % 1 else "integer")


def types_of(case: Case) -> frozenset[str]:
    """The types that a case allows. "number" comes with "integer"."""
    types = _ALL_TYPES
    for given in all_of(case, "type"):
        names = set(map(str, given)) if isinstance(given, list | tuple) else {str(given)}
        types &= names | ({"integer"} if "number" in names else set())
    if (constants := constants_of(case)) is not None:
        types &= set(map(type_of, constants))
    return types


def constants_of(case: Case) -> list[Any] | None:
    """The values that `const` and `enum` allow, or None if the case has neither."""
    lists = [[value] for value in all_of(case, "const")]
    lists += [list(listed) for listed in all_of(case, "enum") if isinstance(listed, list | tuple)]
    if not lists:
        return None
    others = [{(type_of(value), repr(value)) for value in other} for other in lists[1:]]
    return [value for value in lists[0] if all((type_of(value), repr(value)) in other for other in others)]


def all_of(case: Case, keyword: str) -> list[Any]:
    return [part[keyword] for part in case if keyword in part]


def counts_of(case: Case, low: str, high: str) -> tuple[int, int | None]:
    """The tightest values of two keywords such as `minItems` and `maxItems`."""
    lows, highs = ([one for one in all_of(case, key) if isinstance(one, int)] for key in (low, high))
    return max([0, *lows]), min(highs, default=None)


def required_of(case: Case) -> list[str]:
    return [str(name) for names in all_of(case, "required") for name in names]


def schemas_of_property(case: Case, name: str | None) -> list[Any]:
    """The schemas that a property must fit. None stands for any name that the case does not list."""
    return [
        part.get("properties", {}).get(
            name, True if part.get("patternProperties") else part.get("additionalProperties", True)
        )
        for part in case
    ]


def schemas_of_item(case: Case, index: int) -> list[Any]:
    found = []
    for part in case:
        first, rest = part.get("prefixItems", ()), part.get("items", True)
        if isinstance(rest, list):  # before draft 2020
            first, rest = rest, part.get("additionalItems", True)
        found.append(first[index] if isinstance(first, list) and index < len(first) else rest)
    return found


def _is_empty(case: Case) -> bool:
    return not types_of(case)
