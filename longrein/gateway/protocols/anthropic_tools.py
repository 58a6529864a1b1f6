"""The tools of Anthropic's Messages, as functions.

Claude is trained to know `bash`, the text editor, `memory` and `wait`, so a request gives only their type. Their
parameters here are those that the clients' handlers read.
"""

from typing import Any

from longrein.gateway.limits import RepeatedText
from longrein.gateway.protocols import parsing, tools
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_object, kind_of
from longrein.gateway.protocols.tools import parameter, parameters
from longrein.types.errors import RequestError
from longrein.types.messages import FunctionTool

_PATH = parameter("string", "The absolute path of the file or folder.")
_EDITING = {
    "view_range": parameter(
        "array",
        "For view: the first and last line, counted from 1. A last line of -1 means the end.",
        items={"type": "integer"},
    ),
    "file_text": parameter("string", "For create: the whole text of the file."),
    "old_str": parameter("string", "For str_replace: the exact text to replace, which must occur once in the file."),
    "new_str": parameter("string", "For str_replace: the text to put in its place."),
    "insert_line": parameter("integer", "For insert: the line after which to insert, or 0 for the top."),
}
_INSERT_TEXT = parameter("string", "For insert: the text to insert.")
_OLD_NEW_STR = parameter("string", "For str_replace: the text to put in its place. For insert: the text to insert.")
_EDITS = ("view", "create", "str_replace", "insert")


def _command(*names: str) -> dict[str, Any]:
    return parameter("string", "What to do.", enum=list(names))


def _editor(commands: tuple[str, ...], **changes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    description = "Views, creates and edits text files. Viewing a folder lists it."
    return description, parameters(["command", "path"], command=_command(*commands), path=_PATH, **_EDITING | changes)


_BASH = (
    "Runs a command in a bash session. The folder and the variables last from one call to the next.",
    parameters(
        [],
        command=parameter("string", "The command to run. It is needed unless restart is true."),
        restart=parameter("boolean", "Set this to true to start a new session."),
    ),
)
_MEMORY = (
    "Keeps notes in files under /memories, which outlast this conversation. View that folder before you start a "
    "task, and write down your progress as you work.",
    parameters(
        ["command"],
        command=_command(*_EDITS, "delete", "rename"),
        path=parameter("string", "A path that starts with /memories. Every command but rename needs it."),
        **_EDITING,
        insert_text=_INSERT_TEXT,
        old_path=parameter("string", "For rename: the present path."),
        new_path=parameter("string", "For rename: the new path."),
    ),
)
_WAIT = (
    "Waits until a call that is still running has a result. Use it when you have nothing else to do.",
    parameters([], timeout_seconds=parameter("integer", "The longest time to wait.")),
)
_BUILT_IN = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor((*_EDITS, "undo_edit"), new_str=_OLD_NEW_STR),
    "text_editor_20250124": _editor((*_EDITS, "undo_edit"), new_str=_OLD_NEW_STR),
    "text_editor_20250429": _editor(_EDITS, new_str=_OLD_NEW_STR),
    "text_editor_20250728": _editor(_EDITS, insert_text=_INSERT_TEXT),
    "memory_20250818": _MEMORY,
    "wait_20261101": _WAIT,
}


class _AnthropicTool(WireObject):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Any = None
    input_examples: list[Any] | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    max_characters: int | None = None
    max_wait_seconds: int | None = None
    cache_control: Unused = None
    eager_input_streaming: Unused = None
    strict: Unused = None

    def as_function(self) -> FunctionTool:
        description, schema = _BUILT_IN.get(self.type or "", (self.description, self.input_schema))
        notes = [f"An example of its input: {parsing.serialize(example)}" for example in self.input_examples or ()]
        if self.max_characters:
            notes.append(f"A view is cut off after {self.max_characters} characters.")
        if self.max_wait_seconds:
            notes.append(f"A wait lasts at most {self.max_wait_seconds} seconds.")
        return parsing.function_tool(self.name, tools.with_notes(description, *notes), schema)


class AnthropicTools:
    """A request's tools by name, as its messages add and remove them."""

    def __init__(self, offered: list[JsonObject]) -> None:
        self.defined: dict[str, FunctionTool] = {}
        self.shown: dict[str, FunctionTool] = {}
        self.deferred: dict[str, FunctionTool] = {}
        """The tools that are shown where a search finds them, so that the start of the prompt does not change."""
        self._repeats = RepeatedText()
        # No one here runs the provider's own search, so the model is shown all that it could have found.
        self._provider_search = any(map(_is_provider_search, offered))
        for index, fields in enumerate(offered):
            name = fields.get("name")
            if isinstance(name, str) and name in self.defined:
                raise RequestError(f"Two tools have the name {name!r:.80}.", param="tools")
            self.define(fields, f"tools[{index}]")

    def define(self, fields: JsonObject, at: str) -> None:
        """Define a tool, or define it anew."""
        if _is_provider_search(fields):
            return
        kind = kind_of(fields, "custom")
        if kind != "custom" and kind not in _BUILT_IN:
            raise tools.provider_tool_error(kind, at)
        tool = from_object(fields, _AnthropicTool, at)
        tools.check_direct(tool.allowed_callers, at)
        self.defined[tool.name] = tool.as_function()
        self.remove(tool.name, at)
        place = self.deferred if tool.defer_loading and not self._provider_search else self.shown
        place[tool.name] = self.defined[tool.name]

    def reference_text(self, name: str) -> str:
        """Return what the model sees in place of a reference to a tool."""
        text = parsing.serialize(self.defined.get(name, name))
        self._repeats.add(len(text))
        return text

    def add(self, name: str, at: str) -> None:
        """Show the model a tool that has been defined."""
        self.remove(name, at)
        self.shown[name] = self.defined[name]

    def remove(self, name: str, at: str) -> None:
        """Stop offering a tool. It stays defined."""
        if name not in self.defined:
            raise RequestError(f"`{at}` names the tool {name!r:.80}, which has not been defined.", param=at)
        self.shown.pop(name, None)
        self.deferred.pop(name, None)


def _is_provider_search(fields: JsonObject) -> bool:
    return kind_of(fields).startswith("tool_search_tool_")
