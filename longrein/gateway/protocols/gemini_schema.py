"""Gemini's schemas, which follow OpenAPI 3.0 and protobuf's JSON, as JSON Schema for templates and grammars."""

from contextlib import suppress
from typing import Any

import msgspec

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_KEYWORDS = {
    "additional_properties": "additionalProperties",
    "any_of": "anyOf",
    "defs": "$defs",
    "max_items": "maxItems",
    "max_length": "maxLength",
    "max_properties": "maxProperties",
    "min_items": "minItems",
    "min_length": "minLength",
    "min_properties": "minProperties",
    "property_ordering": "propertyOrdering",
    "ref": "$ref",
}
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "$defs")


def json_schema(schema: Any) -> Any:
    """Convert a schema. One that is JSON Schema already comes back as it is, with its keys in their order."""
    if isinstance(schema, list):
        return list(map(json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    converted: dict[str, Any] = {}
    for key, value in schema.items():
        keyword = _KEYWORDS.get(key) or key
        if value is not None or keyword in ("default", "const"):
            converted[keyword] = _converted_value(keyword, value)
    if converted.get("type") == "type_unspecified":
        del converted["type"]
    if converted.get("format") == "enum":
        del converted["format"]
    if converted.get("type") in ("integer", "number", "boolean") and isinstance(converted.get("enum"), list):
        converted["enum"] = list(map(_unquoted, converted["enum"]))  # Gemini's are strings whatever the type.
    order = converted.pop("propertyOrdering", None)
    properties = converted.get("properties")
    if isinstance(order, list) and isinstance(properties, dict):
        ordered = {name: properties[name] for name in map(str, order) if name in properties}
        converted["properties"] = ordered | properties
    return _or_null(converted) if converted.pop("nullable", False) else converted


def _converted_value(keyword: str, value: Any) -> Any:
    if keyword in _SUBSCHEMAS:
        return json_schema(value)
    if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
        return {name: json_schema(subschema) for name, subschema in value.items()}
    if keyword in _COUNTS:
        return _unquoted(value)  # Protobuf writes a 64-bit number as a string.
    if keyword == "type" and isinstance(value, str):
        return value.lower()
    if keyword == "$ref" and isinstance(value, str):
        return value.replace("#/defs/", "#/$defs/", 1)
    return value


def _unquoted(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=int | float | bool)
    return value


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Allow null as pydantic does for an optional field, which is the form that grammars and templates know best."""
    outer: dict[str, Any] = {
        key: schema.pop(key) for key in ("title", "description", "default", "$defs") if key in schema
    }
    if not schema or schema.get("type") == "null":
        return schema | outer
    options = schema["anyOf"] if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) else [schema]
    return {"anyOf": [*options, {"type": "null"}], **outer}
