"""OpenAI's Responses: the request. Its reply is in `responses_writer`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.core.errors import RequestError
from longrein.core.messages import Message, Part, Reasoning, Text, ToolCall
from longrein.gateway.asks import Ask, CallChoice, Follows
from longrein.gateway.protocols import asking, openai
from longrein.gateway.protocols.protocol import Head
from longrein.gateway.protocols.responses_writer import Callee, ResponsesWriter, earlier_call
from longrein.gateway.wire import MAX_MESSAGES, bad_input, decode_request, json_text

error_body = openai.error_body
_TOOL_SEARCH = "tool_search"


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""


class _Tool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    format: dict[str, Any] | None = None
    execution: str | None = None
    tools: list["_Tool"] = []


class _Item(msgspec.Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    output: str | list[_Part] | None = None
    tools: list[_Tool] = []


class _Choice(msgspec.Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class _TextSettings(msgspec.Struct):
    format: _Format | None = None


class _ReasoningSettings(msgspec.Struct):
    effort: str | None = None


class _Request(openai.Fields, kw_only=True):
    input: str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: CallChoice | _Choice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: asking.Count | None = None
    text: _TextSettings | None = None
    reasoning: _ReasoningSettings | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    truncation: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    client_metadata: Any = None

    def ask(self) -> Ask:
        asking.refuse(
            background=self.background,
            conversation=self.conversation,
            prompt=self.prompt,
            truncation=self.truncation == "auto",
            top_logprobs=self.top_logprobs or "message.output_text.logprobs" in (self.include or ()),
        )
        opening = [asking.said("system", self.instructions)] if self.instructions else []
        follows = None
        if self.previous_response_id is not None:
            follows = Follows(*earlier_call(self.previous_response_id), at=len(opening))
        choice, effort = self.tool_choice, self.reasoning and self.reasoning.effort
        return asking.conversation_ask(
            [*opening, *_messages(self._items())],
            [tool for tool, _ in _flattened(self._offered())],
            asking.reasoning_settings(effort or None) | (self.chat_template_kwargs or {}),
            asking.sampling(self.max_output_tokens, self.temperature, self.top_p, json_schema=self._schema()),
            calls=choice if isinstance(choice, str) else "auto",
            forced_tool=_flat_name(choice.namespace, choice.name) if isinstance(choice, _Choice) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            found_tools=[tool for tool, _ in _flattened(self._found())],
            follows=follows,
        )

    def writer(self, head: Head) -> ResponsesWriter:
        callees = {tool["function"]["name"]: callee for tool, callee in _flattened(self._offered() + self._found())}
        echoed = {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return ResponsesWriter(head, echoed, callees)

    def _items(self) -> list[_Item]:
        return [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _offered(self) -> list[_Tool]:
        with bad_input("tools"):
            return msgspec.convert(self.tools or [], list[_Tool])

    def _found(self) -> list[_Tool]:
        return [tool for item in self._items() for tool in item.tools]

    def _schema(self) -> str | None:
        wanted = self.text and self.text.format
        if not wanted or wanted.type == "text":
            return None
        if wanted.type == "json_schema" and wanted.schema is None:
            raise RequestError("text.format needs a schema.", param="text")
        return asking.ANY_OBJECT if wanted.type == "json_object" else json_text(wanted.schema)


def read(body: bytes, address: Mapping[str, str]) -> _Request:
    return decode_request(body, _Request)


def token_count(tokens: int) -> dict[str, Any]:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _flattened(tools: list[_Tool], group: _Tool | None = None) -> Iterator[tuple[asking.Tool, Callee]]:
    """Templates know only functions. Each tool as one, with what the client is to get when the model calls it."""
    for tool in tools:
        namespace, notes = (group.name, [group.description]) if group else (None, [])
        notes.append(tool.description)
        kind, name, parameters = "function_call", tool.name or "", tool.parameters
        if tool.type == "namespace":
            yield from _flattened(tool.tools, tool)
            continue
        if tool.type == "custom":
            kind = "custom_tool_call"
            parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
            if tool.format and (grammar := tool.format.get("definition")):
                notes.append(f"The input follows this {tool.format.get('syntax')} grammar:\n{grammar}")
        elif tool.type == _TOOL_SEARCH and tool.execution == "client":
            kind, name = "tool_search_call", _TOOL_SEARCH
        elif tool.type != "function":
            asking.leave_out_hosted_tool(tool.type)
            continue
        description = "\n\n".join(filter(None, notes)) or tool.description
        flat = asking.function_tool(name and _flat_name(namespace, name), description, parameters)
        yield flat, Callee(kind, name, namespace)


def _messages(items: list[_Item]) -> Iterator[Message]:
    """One turn of the model is several items in a row."""
    turn: list[Part] = []
    for item in items:
        read = _read_item(item)
        last = type(turn[-1]) if turn else None
        follows_a_turn = (isinstance(read, Reasoning) and last is not Reasoning) or type(read) is last is Text
        if turn and (isinstance(read, Message) or follows_a_turn):
            yield asking.assistant(turn)
            turn = []
        if isinstance(read, Message):
            yield read
        else:
            turn.append(read)
    if turn:
        yield asking.assistant(turn)


def _read_item(item: _Item) -> Message | Part:
    call_id, name = item.call_id or "", _flat_name(item.namespace, item.name)
    match item.type:
        case "message" | None if item.role is not None:
            text = _text(item.content)
            return Text(text) if item.role == "assistant" else asking.said(item.role, text)
        case "reasoning":
            return Reasoning(_text(item.content) or _text(item.summary))
        case "function_call" | "tool_search_call":
            arguments = item.arguments if isinstance(item.arguments, str) else asking.spelled(item.arguments)
            return ToolCall(call_id, name or _TOOL_SEARCH, arguments)
        case "custom_tool_call":
            return ToolCall(call_id, name, asking.spelled({"input": item.input}))
        case "function_call_output" | "custom_tool_call_output":
            return asking.said("tool", _text(item.output), call_id)
        case "tool_search_output":
            return asking.said("tool", "\n".join(asking.spelled(tool) for tool, _ in _flattened(item.tools)), call_id)
        case "item_reference" | None:
            raise RequestError(
                "An input item is only a reference. Send whole items, as clients do with `store: false`, or use "
                "previous_response_id.",
                param="input",
            )
    raise RequestError(f"An input item of type {item.type!r:.80} cannot be shown to this model.", param="input")


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, str):
        return content
    for part in content or ():
        if not part.type.endswith(("text", "refusal")):
            asking.refuse_part(part.type)
    return "".join(part.text or part.refusal for part in content or ())
