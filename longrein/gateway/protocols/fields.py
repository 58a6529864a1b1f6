"""Reads JSON into a protocol's types, and decides what becomes of a field that they lack.

Refusing every unknown field would end most harnesses, each of which sends a setting that only one provider knows.
Passing over every one would train on conversations of which a part is missing. So what could hold a part of the
conversation, or name one, is refused, and the rest is logged once.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from longrein.gateway.request_body import bad_input, decode
from longrein.telemetry.logs import warn_once
from longrein.types.errors import RequestError

Unused = Any
"""The type of a field that is accepted and has no effect. docs/reference/protocols.md lists the SDKs' own."""
JsonObject = dict[str, Any]
"""A JSON object that is read once its `type` has been looked at."""
_POINTS_BACK = re.compile("previous|parent|conversation|thread|history|continu|resum", re.IGNORECASE)
_TEXT_OR_REPLY_ID = re.compile(r"\s|[^\x00-\x7f]|[0-9a-f]{28}(?<![0-9a-f]{29})(?![0-9a-f])")


class WireObject(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object in a request, with the fields that we know."""

    refused: ClassVar[tuple[str, ...]] = ()
    """Fields of the protocol that cannot be honoured. They may be null, false, or an empty string or list."""


S = TypeVar("S", bound=WireObject)


def from_json(body: bytes, wire_type: type[S], at: str = "") -> S:
    """Decode JSON as a wire type. `at` is its place in the request. Only JSON with an unknown field is read twice."""
    try:
        return decode(body, wire_type, at)
    except RequestError as error:
        if "unknown field" not in str(error):
            raise
    with bad_input(at):
        known = _without_unknown(decode(body, JsonObject, at), _type_of(wire_type), at)
        return decode(msgspec.json.encode(known), wire_type, at)


def from_object(fields: Any, wire_type: type[S], at: str = "") -> S:
    """Convert decoded JSON to a wire type. `at` is its place in the request."""
    with bad_input(at):
        try:
            return msgspec.convert(fields, wire_type)
        except msgspec.ValidationError as error:
            if "unknown field" not in str(error):
                raise
        return msgspec.convert(_without_unknown(fields, _type_of(wire_type), at), wire_type)


def kind_of(fields: Mapping[str, Any], default: str = "") -> str:
    """Return an object's `type`."""
    return str(fields.get("type") or default)


def cannot_honor(what: str, at: str, fix: str = "Leave it out.") -> RequestError:
    """Make the error for something that the protocol has and this gateway does not."""
    return RequestError(f"{what}, at `{at:.200}`, cannot be honoured by this gateway. {fix}", param=at[:200])


@functools.cache
def _type_of(wire_type: type[WireObject]) -> inspect.Type:
    return inspect.type_info(wire_type)


def _without_unknown(value: Any, expected: inspect.Type, at: str) -> Any:
    """Drop or refuse unknown fields at any depth. What does not fit its type is left for the decoder to name."""
    for option in expected.types if isinstance(expected, inspect.UnionType) else (expected,):
        if isinstance(option, inspect.ListType) and isinstance(value, list):
            return [_without_unknown(item, option.item_type, f"{at}[{i}]") for i, item in enumerate(value)]
        if isinstance(option, inspect.StructType) and isinstance(value, dict):
            return _known_fields(value, option, at)
    return value


def _known_fields(fields: JsonObject, expected: inspect.StructType, at: str) -> JsonObject:
    assert issubclass(expected.cls, WireObject)
    types = {field.encode_name: field.type for field in expected.fields}
    known = {}
    for name, value in fields.items():
        place = f"{at}.{name}" if at else name
        if name in types:
            known[name] = _without_unknown(value, types[name], place)
        elif name not in expected.cls.refused:
            _pass_over(name, value, place)
        elif value not in (None, False, "", []):
            raise RequestError(f"`{place}` cannot be honoured by this gateway. Leave it out.", param=place)
    return known


def _pass_over(name: str, value: Any, place: str) -> None:
    if _could_carry_history(name, value):
        raise RequestError(
            f"The field `{place:.200}` is unknown here, and could hold a part of the conversation. Leave it out.",
            param=place[:200],
        )
    if value not in (None, "", [], {}):
        warn_once(f"A request has the field {name!r:.80}, which is unknown here and has no effect.")


def _could_carry_history(name: str, value: Any) -> bool:
    """Check whether a field could hold or name messages.

    It cannot if it is empty, a number, a flag, an object of those, or one word that names nothing earlier.
    """
    if not value:
        return False
    if isinstance(value, list) or _POINTS_BACK.search(name):
        return True
    if isinstance(value, dict):
        return any(item and isinstance(item, str | list | dict) for item in value.values())
    return isinstance(value, str) and bool(_TEXT_OR_REPLY_ID.search(value))
