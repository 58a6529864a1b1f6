"""Made-up messages that are put to a template to see what it does."""

import json
from typing import Any

from longrein.tokenizer_alignment.template import Chat, ChatTemplate, clock_at
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Role, Text, ToolCall

NAME, KEY, VALUE, CALL_ID = "probe_tool", "probe_key", "probe value", "probe0000"


def tool(types: dict[str, str]) -> dict[str, Any]:
    """Takes the type of each argument."""
    properties = {key: {"type": kind, "description": "Text."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": [KEY]}
    return {"type": "function", "function": {"name": NAME, "description": "probe purpose", "parameters": parameters}}


TOOLS = [tool({KEY: "string"})]


def said(role: Role, text: str) -> Message:
    return Message(role, (Text(text),))


def call(value: str = VALUE, call_id: str = CALL_ID) -> ToolCall:
    return ToolCall(call_id, NAME, json.dumps({KEY: value}))


def reply(*parts: Part) -> Message:
    return Message("assistant", parts)


def result(text: str, call_id: str = CALL_ID) -> Message:
    return Message("tool", (Text(text),), call_id, NAME)


QUESTION, RESULT = said("user", "probe question"), result("probe result")
TEXT, THOUGHT = Text("probe text"), Reasoning("probe thought")


def attempt(template: ChatTemplate, chats: list[Chat], prompting: bool = True, /, **variables: Any) -> str:
    """The rendering, or "" if the template refuses."""
    try:
        return template.render(chats, {"strftime_now": clock_at(0), **variables}, prompting=prompting)
    except RequestError:
        return ""
