"""The parsing steps that every protocol shares, so that the same request gives the same tokens in text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from longrein.gateway.request_body import json_text
from longrein.gateway.requests import CompletionRequest, PreviousCall, ToolChoice
from longrein.telemetry.logs import warn_once
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation, FunctionTool, Message, TemplateArgs
from longrein.types.turns import Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
PositiveCount = Annotated[int, Meta(ge=1)]
Replies = Annotated[int, Meta(ge=1, le=128)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, lt=2**30)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stops = Annotated[list[str], Meta(max_length=MAX_STOPS)]
ANY_OBJECT = '{"type":"object"}'


def refuse(**fields: object) -> None:
    """Refuse the request for the first of these fields that is set."""
    for name, value in fields.items():
        if value:
            raise RequestError(f"`{name}` cannot be honoured by this gateway. Leave it out.", param=name)


def sampling(
    *,
    max_tokens: int | None,
    temperature: float | None,
    top_p: float | None,
    top_k: int | None = None,
    stop: Iterable[str] | None = None,
    seed: int | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: dict[str, float] | None = None,
    json_schema: str | None = None,
) -> Sampling:
    """Turn a request's sampling fields, any of which may be missing, into settings."""
    stop = tuple(filter(None, stop or ()))
    if any(len(text) > MAX_STOP_LENGTH for text in stop):
        raise RequestError(f"A stop string may have at most {MAX_STOP_LENGTH} characters.", param="stop")
    # Engines decode greedily below this temperature, and a top_p of 0 leaves one token.
    greedy = top_p == 0 or (temperature is not None and temperature < 1e-6)
    return Sampling(
        max_tokens=max_tokens,
        temperature=0.0 if greedy else temperature or 1.0,
        top_p=top_p or 1.0,
        top_k=top_k if top_k and top_k > 0 else None,
        seed=None if seed is None else seed % 2**62,
        stop=stop,
        presence_penalty=presence_penalty or 0.0,
        frequency_penalty=frequency_penalty or 0.0,
        logit_bias=logit_bias or None,
        json_schema=json_schema,
    )


def function_tool(name: str | None, description: str | None, parameters: Any) -> FunctionTool:
    """Define a tool as chat completions do, which is the form that templates take."""
    if not name:
        raise RequestError("A tool has no name.", param="tools")
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def serialize(value: Any) -> str:
    """Write JSON that goes into a message, spaced as templates space it."""
    json_text(value)  # For its limit on nesting.
    return json.dumps(value, ensure_ascii=False)


def reasoning_settings(
    effort: str | None, *, on: bool = False, off: bool = False, budget: int | None = None
) -> dict[str, Any]:
    """Put thinking under the two names that `TemplateSettings` translates for each model. A budget turns it on."""
    if budget and budget > 0:
        warn_once("A request has a budget for thinking, which is not enforced. Only its limit on the whole reply is.")
    settings: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if on or off or budget:
        settings["enable_thinking"] = not off
    return settings


def conversation_request(
    messages: Iterable[Message],
    tools: Sequence[FunctionTool],
    settings: Mapping[str, Any],
    sampling: Sampling,
    *,
    tool_choice: ToolChoice = "auto",
    forced_tool: str | None = None,
    parallel_calls: bool = True,
    found_tools: Sequence[FunctionTool] = (),
    replies: int = 1,
    alternatives: int = 0,
    previous_call: PreviousCall | None = None,
) -> CompletionRequest:
    """Make the request for a conversation. `settings` are the chat template's arguments."""
    if forced_tool is not None:
        if all(tool["function"]["name"] != forced_tool for tool in (*tools, *found_tools)):
            raise RequestError(f"tool_choice names {forced_tool!r}, which is not in tools.", param="tool_choice")
        tool_choice = "required"
        parallel_calls = False
    if tool_choice == "required":
        if not tools:
            raise RequestError("tool_choice is required, but there are no tools.", param="tool_choice")
        sampling = replace(sampling, json_schema=None)  # A schema binds only an answer, and this reply is to be a call.
    template_args = TemplateArgs(tools=json_text(tools or None), template_kwargs=json_text(settings))
    conversation = Conversation(tuple(messages), template_args)
    if not conversation.messages:
        raise RequestError("The request has no messages.", param="messages")
    return CompletionRequest(
        prompt=conversation,
        sampling=sampling,
        replies=replies,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_calls=parallel_calls,
        alternatives=alternatives,
        found_tools=found_tools,
        previous_call=previous_call,
    )
