"""Decides by a tool's JSON Schema what arguments mean, where a model writes them without types.

The text `42` can be a number or a string. The schema only chooses among such readings. It never changes or rejects
a value, since it is the harness that tells a model of a wrong argument.
"""

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, TypeGuard
from urllib.parse import unquote

import regex

SchemaBranch = list[dict[str, Any]]
"""Schemas that must all hold. Their references and alternatives have been expanded."""

MAX_BRANCHES = 256
MAX_EXPANSIONS = 10_000
MAX_MATCHES = 10_000
"""A schema comes from an agent, so the work that it can cause for a reply is bounded. Past that, it says nothing."""

_TYPE_NAMES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean", "bool"},
    int: {"integer", "number", "int", "float"},
    float: {"number", "float"},
    str: {"string", "str"},
    list: {"array", "list"},
    dict: {"object", "dict"},
}
"""Tools that were written by hand often have Python's names."""
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZE_NAMES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}


@dataclass(frozen=True, eq=False)
class CandidateValues:
    """The values that one piece of a reply can stand for. Of those that fit equally well, the first is taken."""

    options: list[Any]


class ParameterSchema:
    """The schema of one tool's arguments."""

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._expansions = 0
        self._matches_run = 0
        self._expanded: dict[tuple[int, ...], list[SchemaBranch]] = {}
        self._cast_results: dict[tuple[int, ...], tuple[Any, int, Any]] = {}

    def names(self, key: str) -> bool:
        """Check whether the schema lists an argument among its `properties`."""
        schemas = itertools.chain.from_iterable(self._branches_of([self._root]))
        return any(key in _as_object(schema.get("properties")) for schema in schemas)

    def admits(self, key: str) -> bool:
        """Check whether the schema covers an argument: by name, by a pattern, or by a rule for all others."""
        for branch in self._branches_of([self._root]):
            if any(schema is True or isinstance(schema, dict) for schema in self._schemas_of_key(branch, key)):
                return True
        return False

    def cast(self, arguments: Any) -> tuple[Any, int]:
        """Replace each `CandidateValues` by its best option. Also return how many of the schema's rules are broken."""
        return self._cast(arguments, [self._root])

    def _cast(self, written: Any, schemas: list[Any]) -> tuple[Any, int]:
        # Without this memory, a recursive union would cost time exponential in the depth of the value.
        key = (id(written), *map(id, schemas))
        if key not in self._cast_results:
            self._cast_results[key] = (*self._best(written, schemas), written)  # Holding `written` keeps its id unique.
        return self._cast_results[key][:2]

    def _best(self, written: Any, schemas: list[Any]) -> tuple[Any, int]:
        options = written.options if isinstance(written, CandidateValues) else [written]
        pairs = list(itertools.product(options, self._branches_of(schemas)))
        typed = [(option, branch) for option, branch in pairs if all(_has_type(option, schema) for schema in branch)]
        if not typed:
            value, _ = self._fit(options[0], [])
            return value, 1
        fits = []
        for option, branch in typed:
            value, broken = self._fit(option, branch)
            if not broken:
                return value, 0
            fits.append((value, broken))
        return min(fits, key=operator.itemgetter(1))

    def _fit(self, written: Any, branch: SchemaBranch) -> tuple[Any, int]:
        """Cast the members of a value under one branch, and count the rules that it and they break."""
        value = written
        broken = 0
        if isinstance(written, dict):
            members = {key: self._cast(item, self._schemas_of_key(branch, key)) for key, item in written.items()}
            value = {key: item for key, (item, _) in members.items()}
            broken = sum(count for _, count in members.values())
        elif isinstance(written, list):
            items = [self._cast(item, _schemas_of_index(branch, index)) for index, item in enumerate(written)]
            value = [item for item, _ in items]
            broken = sum(count for _, count in items)
        return value, broken + sum(self._broken_rules(value, schema) for schema in branch)

    def _broken_rules(self, value: Any, schema: dict[str, Any]) -> int:
        rules_hold = []
        if isinstance(schema.get("enum"), list):
            listed = any(_equal(value, member) for member in schema["enum"])
            rules_hold.append(listed or (value is None and schema.get("nullable") is True))
        if "const" in schema:
            rules_hold.append(_equal(value, schema["const"]))
        if "not" in schema:
            rules_hold.append(self._cast(value, [schema["not"]])[1] > 0)
        if _is_number(value):
            for keyword, holds in _NUMBER_BOUNDS.items():
                if _is_number(schema.get(keyword)):
                    rules_hold.append(holds(value, schema[keyword]))
        if type(value) in _SIZE_NAMES:
            least = schema.get(f"min{_SIZE_NAMES[type(value)]}")
            most = schema.get(f"max{_SIZE_NAMES[type(value)]}")
            rules_hold.append(not _is_number(least) or len(value) >= least)
            rules_hold.append(not _is_number(most) or len(value) <= most)
        if isinstance(value, str) and "pattern" in schema:
            rules_hold.append(self._matches(schema["pattern"], value))
        if isinstance(value, dict):
            rules_hold += [key in value for key in _as_array(schema.get("required")) if isinstance(key, str)]
        return rules_hold.count(False)

    def _schemas_of_key(self, branch: SchemaBranch, key: str) -> list[Any]:
        schemas = []
        for schema in branch:
            patterns = _as_object(schema.get("patternProperties"))
            properties = _as_object(schema.get("properties"))
            named = [member for pattern, member in patterns.items() if self._matches(pattern, key)]
            if key in properties:
                named.append(properties[key])
            schemas += named or [schema.get("additionalProperties")]
        if all(schema is None for schema in schemas):
            return [schema["unevaluatedProperties"] for schema in branch if "unevaluatedProperties" in schema]
        return schemas

    def _branches_of(self, schemas: list[Any]) -> list[SchemaBranch]:
        """Expand each part of the schema once, so that a long value does not use up the bound."""
        key = tuple(map(id, schemas))
        if key not in self._expanded:
            self._expanded[key] = self._expand_all(schemas, ())
        return self._expanded[key]

    def _expand_all(self, schemas: list[Any], enclosing: tuple[int, ...]) -> list[SchemaBranch]:
        """List the ways in which all the schemas can hold. `enclosing` has the ids of those being expanded."""
        branches: list[SchemaBranch] = [[]]
        for schema in schemas:
            self._expansions += len(branches)
            if schema is False:
                branches = _conjunction(branches, [[{"type": []}]])
            elif isinstance(schema, dict) and id(schema) not in enclosing and self._expansions < MAX_EXPANSIONS:
                branches = _conjunction(branches, self._expand(schema, (*enclosing, id(schema))))
        return branches

    def _expand(self, schema: dict[str, Any], enclosing: tuple[int, ...]) -> list[SchemaBranch]:
        branches = [[schema]]
        if "$ref" in schema or "allOf" in schema:
            parts = [self._resolve(schema.get("$ref")), *_as_array(schema.get("allOf"))]
            branches = _conjunction(branches, self._expand_all(parts, enclosing))
        if "if" in schema:
            otherwise = self._expand_all([schema.get("else")], enclosing)
            conditional = self._expand_all([schema["if"], schema.get("then")], enclosing)
            otherwise = _conjunction([[{"not": schema["if"]}]], otherwise)
            branches = _conjunction(branches, conditional + otherwise)
        for union in ("anyOf", "oneOf"):
            members = _as_array(schema.get(union))
            if members:
                alternatives = [branch for member in members for branch in self._expand_all([member], enclosing)]
                branches = _conjunction(branches, alternatives)
        if schema.get("nullable") is True:  # OpenAPI's way, which Gemini's clients and transformers use.
            branches.append([{"type": "null"}])
        return branches

    def _resolve(self, reference: Any) -> Any:
        """Find what a reference into the tool's own schema points at. Nothing is ever fetched."""
        if not isinstance(reference, str):
            return None
        address, _, pointer = unquote(reference).partition("#")
        definitions = [
            *_as_object(self._root.get("$defs")).values(),
            *_as_object(self._root.get("definitions")).values(),
        ]
        named = [_as_object(schema) for schema in (self._root, *definitions)]
        self._expansions += len(named) // 200
        target: Any = next((schema for schema in named if not address or schema.get("$id") == address), None)
        if pointer and not pointer.startswith("/"):
            return next((schema for schema in named if schema.get("$anchor") == pointer), None)
        for step in pointer.split("/")[1:]:
            members = (
                {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else _as_object(target)
            )
            target = members.get(step.replace("~1", "/").replace("~0", "~"))
        return target

    def _matches(self, pattern: Any, text: str) -> bool:
        """Search for a pattern. One that is invalid, or would take long to compile or to run, is taken to match."""
        self._matches_run += 1
        if not isinstance(pattern, str) or len(pattern) > 500 or self._matches_run > MAX_MATCHES:
            return True
        if math.prod(max(int(count), 1) for count in regex.findall(r"\{\s*(\d+)", pattern)) > 10_000:
            return True
        try:
            return regex.search(pattern, text, timeout=0.05) is not None
        except (regex.error, TimeoutError):
            self._matches_run += MAX_MATCHES // 4
            return True


def _conjunction(first: list[SchemaBranch], second: list[SchemaBranch]) -> list[SchemaBranch]:
    """List the ways in which one of the first branches and one of the second both hold."""
    pairs = itertools.islice(itertools.product(first, second), MAX_BRANCHES)
    return [(one + other)[:MAX_BRANCHES] for one, other in pairs]


def _schemas_of_index(branch: SchemaBranch, index: int) -> list[Any]:
    schemas = []
    for schema in branch:
        leading = _as_array(schema.get("prefixItems"))
        rest = schema.get("items")
        if isinstance(rest, list):  # Drafts before 2020 write a tuple so.
            leading = rest
            rest = schema.get("additionalItems")
        schemas.append(leading[index] if index < len(leading) else rest)
    return schemas


def _has_type(value: Any, schema: dict[str, Any]) -> bool:
    declared = schema.get("type")
    if declared is None:
        return True
    names = declared if isinstance(declared, list) else [declared]
    return any(str(name).lower() in _TYPE_NAMES[type(value)] for name in names)


def _equal(value: Any, other: Any) -> bool:
    """Compare as JSON Schema does, which does not take `True` for 1."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
