"""The tools of OpenAI's Responses, as functions, and the calls of those that have an item type of their own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from longrein.gateway.limits import RepeatedText
from longrein.gateway.protocols import parsing, tools
from longrein.gateway.protocols.content import lines, paragraphs
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_object, kind_of
from longrein.gateway.protocols.tools import parameter, parameters
from longrein.telemetry.logs import warn_once
from longrein.types.errors import RequestError
from longrein.types.messages import FunctionTool

TOOL_SEARCH = "tool_search"
_OFFERED_UNASKED = ("web_search", "image_generation")
"""Codex offers these by default, so refusing them would end every episode."""
_TIMEOUT = parameter("integer", "The time limit, in milliseconds.")


class LocalShellArguments(WireObject, omit_defaults=True):
    """The arguments that the model writes for `local_shell`."""

    command: list[str]
    working_directory: str | None = None
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    user: str | None = None


class ShellArguments(WireObject, omit_defaults=True):
    """The arguments that the model writes for `shell`."""

    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class PatchArguments(WireObject, omit_defaults=True):
    """The arguments that the model writes for `apply_patch`."""

    operation: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None


_BUILT_IN = {
    "local_shell": (
        "Runs one program on the user's machine, and gives its output.",
        parameters(
            ["command"],
            command=parameter(
                "array", 'The program and its arguments, such as ["bash", "-lc", "ls"].', items={"type": "string"}
            ),
            working_directory=parameter("string", "The folder to run it in."),
            env=parameter("object", "Environment variables to set.", additionalProperties={"type": "string"}),
            timeout_ms=_TIMEOUT,
        ),
    ),
    "shell": (
        "Runs shell commands on the user's machine, and gives the output and exit code of each.",
        parameters(
            ["commands"],
            commands=parameter("array", "Command lines, which are run in order.", items={"type": "string"}),
            timeout_ms=_TIMEOUT,
            max_output_length=parameter("integer", "The most characters of output to give."),
        ),
    ),
    "apply_patch": (
        "Creates, changes or deletes one file.",
        parameters(
            ["operation", "path"],
            operation=parameter("string", "What to do.", enum=["create_file", "update_file", "delete_file"]),
            path=parameter("string", "The file's path, from the root of the workspace."),
            diff=parameter(
                "string",
                "For create_file: every line of the file, each with + before it. For update_file: one or more hunks. "
                "A hunk is a line that holds @@, and then lines that start with a space if they stay, - if they go "
                "and + if they are new. Give enough lines that stay to find the place. Write no file headers and no "
                "line numbers.",
            ),
        ),
    ),
}


class _ToolOffer(WireObject, kw_only=True):
    type: str
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    may_go_on: Unused = msgspec.field(default=None, name="async")


class _FunctionOffer(_ToolOffer):
    name: str = ""
    description: str | None = None
    parameters: Any = None
    output_schema: Any = None
    strict: Unused = None


class _CustomFormat(WireObject):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class _CustomOffer(_ToolOffer):
    name: str = ""
    description: str | None = None
    format: _CustomFormat | None = None


class _ToolNamespace(_ToolOffer):
    name: str
    tools: list[JsonObject]
    description: str | None = None


class _SearchOffer(_ToolOffer):
    execution: Literal["client"]
    description: str | None = None
    parameters: Any = None


class _Skill(WireObject):
    name: str
    description: str
    path: str


class _ShellEnvironment(WireObject):
    type: Literal["local"]
    """The others are the provider's containers."""
    skills: list[_Skill] | None = None


class _BuiltInOffer(_ToolOffer):
    environment: _ShellEnvironment | None = None


@dataclass(frozen=True, kw_only=True)
class ClientTool:
    """A tool as the client knows it."""

    item_type: str
    name: str
    namespace: str | None = None


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    """A tool that a request offers: the function that the model sees, and what the client knows it as."""

    function: FunctionTool
    client_tool: ClientTool
    deferred: bool

    @property
    def name(self) -> str:
        """The name that the model calls it by."""
        return tools.name_of(self.function)


def flat_name(namespace: str | None, name: str) -> str:
    """Join a tool's namespace and its name, since templates have no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name


def read_tools(
    listed: list[JsonObject], at: str, repeats: RepeatedText, group: _ToolNamespace | None = None
) -> Iterator[OfferedTool]:
    """Translate a list of tools, with those inside its namespaces."""
    for index, fields in enumerate(listed):
        kind = kind_of(fields)
        place = f"{at}[{index}]"
        if kind == "namespace" and group is None:
            namespace = from_object(fields, _ToolNamespace, place)
            repeats.add(len(namespace.tools) * (len(namespace.name) + len(namespace.description or "")))
            yield from read_tools(namespace.tools, f"{place}.tools", repeats, namespace)
        elif kind.startswith(_OFFERED_UNASKED):
            warn_once(f"A request offers the tool {kind!r:.80}, which only OpenAI can run. The model is not shown it.")
        elif kind != TOOL_SEARCH or fields.get("execution") == "client":  # With no search, deferred tools are shown.
            yield _read_tool(fields, place, group)


def by_name(offered: list[OfferedTool]) -> dict[str, OfferedTool]:
    """Index tools by name. A later definition replaces an earlier one, but a call must lead back to one tool."""
    named: dict[str, OfferedTool] = {}
    for tool in offered:
        if named.get(tool.name, tool).client_tool != tool.client_tool:
            raise RequestError(f"The model would see two tools as {tool.name!r:.80}. Rename one.", param="tools")
        named[tool.name] = tool
    return named


def built_in_fields(item_type: str, arguments: str) -> JsonObject | None:
    """Return the fields of a built-in tool's call item, or None if the model's arguments do not fit in it."""
    try:
        if item_type == "local_shell_call":
            run = msgspec.json.decode(arguments, type=LocalShellArguments)
            return {"action": {"type": "exec", **msgspec.structs.asdict(run)}}
        if item_type == "shell_call":
            return {"action": msgspec.structs.asdict(msgspec.json.decode(arguments, type=ShellArguments))}
        patch = msgspec.json.decode(arguments, type=PatchArguments)
    except msgspec.ValidationError:
        return None
    if patch.operation == "delete_file":
        return {"operation": {"type": patch.operation, "path": patch.path}}
    return {"operation": {"type": patch.operation, "path": patch.path, "diff": patch.diff or ""}}


def _read_tool(fields: JsonObject, at: str, group: _ToolNamespace | None) -> OfferedTool:
    kind = kind_of(fields)
    namespace = group.name if group else None
    offer: _FunctionOffer | _CustomOffer | _SearchOffer | _BuiltInOffer
    if kind == "function":
        offer = from_object(fields, _FunctionOffer, at)
        description = tools.with_notes(_described(offer.description, group), tools.result_note(offer.output_schema))
        function = parsing.function_tool(flat_name(namespace, offer.name), description, offer.parameters)
        client_tool = ClientTool(item_type="function_call", name=offer.name, namespace=namespace)
    elif kind == "custom":
        offer = from_object(fields, _CustomOffer, at)
        grammar = offer.format or _CustomFormat("text")
        description = _described(offer.description, group)
        function = tools.custom_tool(flat_name(namespace, offer.name), description, grammar.syntax, grammar.definition)
        client_tool = ClientTool(item_type="custom_tool_call", name=offer.name, namespace=namespace)
    elif kind == TOOL_SEARCH:
        offer = from_object(fields, _SearchOffer, at)
        function = parsing.function_tool(kind, offer.description, offer.parameters)
        client_tool = ClientTool(item_type="tool_search_call", name=kind)
    elif kind in _BUILT_IN:
        offer = from_object(fields, _BuiltInOffer, at)
        description, schema = _BUILT_IN[kind]
        function = parsing.function_tool(kind, paragraphs(description, _skills_note(offer.environment)), schema)
        client_tool = ClientTool(item_type=f"{kind}_call", name=kind)
    else:
        raise tools.provider_tool_error(kind, at)
    tools.check_direct(offer.allowed_callers, at)
    deferred = bool(offer.defer_loading or (group and group.defer_loading))
    return OfferedTool(function=function, client_tool=client_tool, deferred=deferred)


def _described(description: str | None, group: _ToolNamespace | None) -> str | None:
    return paragraphs(group.description if group else None, description) or description


def _skills_note(environment: _ShellEnvironment | None) -> str | None:
    if environment is None or not environment.skills:
        return None
    listed = (f"- {skill.name}, in {skill.path}: {skill.description}" for skill in environment.skills)
    return lines(["These skills are there. Read the SKILL.md in a skill's folder before you use it.", *listed])
