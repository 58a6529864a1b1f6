"""Chat templates know only functions. This is what the protocols share in turning their other tools into those."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.content import paragraphs
from longrein.gateway.protocols.fields import cannot_honor
from longrein.types.errors import RequestError
from longrein.types.messages import FunctionTool


def name_of(tool: FunctionTool) -> str:
    """Return a function tool's name."""
    return str(tool["function"]["name"])


def parameter(kind: str, description: str, **more: Any) -> dict[str, Any]:
    """Write the JSON Schema of one parameter."""
    return {"type": kind, "description": description, **more}


def parameters(required: Sequence[str], **properties: dict[str, Any]) -> dict[str, Any]:
    """Write the JSON Schema of all of a function's parameters."""
    return {"type": "object", "properties": properties, "required": list(required)}


def with_notes(description: str | None, *notes: str | None) -> str | None:
    """Add what a template has no place for to the end of a tool's description."""
    return paragraphs(description, *notes) or description


def result_note(schema: Any) -> str | None:
    """Describe the schema of a tool's result, if it has one."""
    return f"Its result follows this JSON Schema: {parsing.serialize(schema)}" if schema else None


def custom_tool(name: str, description: str | None, syntax: str | None, grammar: str | None) -> FunctionTool:
    """Define one of OpenAI's custom tools, which take free text, as a function with one argument."""
    note = grammar and f"The input follows this {syntax} grammar:\n{grammar}"
    return parsing.function_tool(name, with_notes(description, note), parameters(["input"], input={"type": "string"}))


def custom_arguments(text: str) -> str:
    """Turn a custom tool's input into its function's arguments."""
    return parsing.serialize({"input": text})


def custom_input(arguments: str) -> str:
    """Read a custom tool's input. If the model wrote other arguments, the tool gets them all, and can object."""
    match msgspec.json.decode(arguments):
        case {"input": str(text), **others} if not others:
            return text
    return arguments


def check_direct(allowed_callers: Collection[str] | None, at: str) -> None:
    """Refuse a tool that the model may not call by itself."""
    if allowed_callers and "direct" not in allowed_callers:
        raise cannot_honor("A tool that only the provider's code may call", at, "Add `direct` to `allowed_callers`.")


def provider_tool_error(kind: str, at: str) -> RequestError:
    """Make the error for a tool that only the provider can run."""
    return cannot_honor(f"A tool of type {kind!r:.80}", at, "Only tools that the client runs on text can be offered.")


def only_allowed(tools: Sequence[FunctionTool], allowed: Collection[str] | None) -> list[FunctionTool]:
    """Leave out the tools that are not allowed, since nothing could keep a model from calling one that it sees."""
    return [tool for tool in tools if allowed is None or name_of(tool) in allowed]


def check_allowed(tools: Sequence[FunctionTool], allowed: Collection[str] | None) -> None:
    """Refuse a list of allowed tools that names one which is not offered."""
    unknown = set(allowed or ()) - set(map(name_of, tools))
    if unknown:
        raise RequestError(f"The allowed tools have {min(unknown)!r:.80}, which is not in tools.", param="tool_choice")
