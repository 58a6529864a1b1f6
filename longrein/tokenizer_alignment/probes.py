"""Made-up messages that are put to a template to see what it does."""

import json

from longrein.types.messages import FunctionTool, Message, Part, Reasoning, Text, ToolCall

NAME = "probe_tool"
DESCRIPTION = "probe purpose"
KEY = "probe_key"
VALUE = "probe value"
CALL_ID = "probe0000"


def tool(argument_types: dict[str, str]) -> FunctionTool:
    """Define the probe tool, with the JSON Schema type of each of its arguments."""
    properties = {key: {"type": json_type, "description": "Text."} for key, json_type in argument_types.items()}
    parameters = {"type": "object", "properties": properties, "required": [KEY]}
    return {"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": parameters}}


def call(value: str = VALUE, call_id: str = CALL_ID) -> ToolCall:
    """Make a call of the probe tool."""
    return ToolCall(call_id, NAME, json.dumps({KEY: value}))


def reply(*parts: Part) -> Message:
    """Make an assistant message."""
    return Message("assistant", parts)


def result(text: str, call_id: str = CALL_ID) -> Message:
    """Make the tool message that answers a call of the probe tool."""
    return Message("tool", (Text(text),), call_id=call_id, name=NAME)


TOOLS = [tool({KEY: "string"})]
QUESTION = Message.of_text("user", "probe question")
RESULT = result("probe result")
TEXT = Text("probe text")
THOUGHT = Reasoning("probe thought")
