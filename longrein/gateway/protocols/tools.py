"""Chat templates know only functions. This is what the protocols share in turning their other tools into those."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.content import paragraphs
from longrein.gateway.protocols.fields import cannot_honour
from longrein.types.errors import RequestError


def name_of(tool: parsing.Tool) -> str:
    return str(tool["function"]["name"])


def parameter(kind: str, description: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "description": description, **more}


def parameters(required: Sequence[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def with_notes(description: str | None, *notes: str | None) -> str | None:
    """What a template has no place for goes at the end of the description."""
    return paragraphs(description, *notes) or description


def result_note(schema: Any) -> str | None:
    return f"Its result follows this JSON Schema: {parsing.spelled(schema)}" if schema else None


def custom_tool(name: str, description: str | None, syntax: str | None, grammar: str | None) -> parsing.Tool:
    """OpenAI's custom tools take free text, which becomes a function's one argument."""
    note = grammar and f"The input follows this {syntax} grammar:\n{grammar}"
    return parsing.function_tool(name, with_notes(description, note), parameters(["input"], input={"type": "string"}))


def custom_arguments(text: str) -> str:
    return parsing.spelled({"input": text})


def custom_input(arguments: str) -> str:
    """If the model wrote other arguments than the one, the tool gets them all, and can say what is wrong."""
    match msgspec.json.decode(arguments):
        case {"input": str(text), **others} if not others:
            return text
    return arguments


def check_direct(allowed_callers: Collection[str] | None, at: str) -> None:
    if allowed_callers and "direct" not in allowed_callers:
        raise cannot_honour("A tool that only the provider's code may call", at, "Add `direct` to `allowed_callers`.")


def hosted(kind: str, at: str) -> RequestError:
    return cannot_honour(f"A tool of type {kind!r:.80}", at, "Only tools that the client runs on text can be offered.")


def only_allowed(tools: Sequence[parsing.Tool], allowed: Collection[str] | None) -> list[parsing.Tool]:
    """Nothing could keep a model from calling a tool that it sees, so one that is not allowed is not shown."""
    return [tool for tool in tools if allowed is None or name_of(tool) in allowed]


def check_allowed(tools: Sequence[parsing.Tool], allowed: Collection[str] | None) -> None:
    if unknown := set(allowed or ()) - set(map(name_of, tools)):
        raise RequestError(f"The allowed tools have {min(unknown)!r:.80}, which is not in tools.", param="tool_choice")
