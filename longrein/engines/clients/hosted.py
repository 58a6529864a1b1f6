"""Models that someone else hosts, through litellm. They give no tokens, so nothing that they say is trained."""

import asyncio
import functools
import importlib
import json
import os
from dataclasses import dataclass
from typing import Any

from longrein.runtime.extras import require
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault, RequestError
from longrein.types.messages import Conversation, Message, Part, Reasoning, TemplateArgs, Text, ToolCall
from longrein.types.turns import Sampling


@dataclass(frozen=True, kw_only=True)
class HostedReply:
    """A hosted model's answer, with the provider's own counts of tokens."""

    message: Message
    cut_short: bool
    """Whether it ended at the limit on tokens."""
    prompt_tokens: int
    completion_tokens: int


def require_litellm(model: str) -> None:
    """Fail with the command that installs litellm, if it is missing."""
    require("litellm", "litellm", f"Calling {model}")


async def ask_hosted(
    model: str, conversation: Conversation, sampling: Sampling, tool_choice: Any = "auto"
) -> HostedReply:
    """Have a hosted model continue a conversation. Keys and addresses come from litellm's own environment variables."""
    litellm = await asyncio.to_thread(_litellm)
    if conversation.template_args.template_kwargs != TemplateArgs().template_kwargs:
        warn_once(f"A request sets thinking, an effort or chat_template_kwargs. They are not passed on to {model}.")
    arguments = _completion_arguments(conversation, sampling, tool_choice)
    try:
        response = await litellm.acompletion(model, **arguments, num_retries=2)
        [choice] = response.choices
        message = _message_from(choice.message)
    except litellm.ContextWindowExceededError as error:
        cause = f"prompt is too long: it is over this model's maximum context length. {error}"
        raise RequestError(cause, code="context_length_exceeded", param="messages") from error
    except Exception as error:  # litellm's errors share no base class.
        raise Fault(f"The hosted model {model} failed: {error}") from error
    return HostedReply(
        message=message,
        cut_short=choice.finish_reason == "length",
        prompt_tokens=response.usage.prompt_tokens,
        completion_tokens=response.usage.completion_tokens,
    )


def _completion_arguments(conversation: Conversation, sampling: Sampling, tool_choice: Any) -> dict[str, Any]:
    """Build litellm's arguments. A setting at its default is left out, since not every provider takes it."""
    arguments: dict[str, Any] = {
        "messages": [message.as_chat() for message in conversation.messages],
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "stop": list(sampling.stop) or None,
    }
    if sampling.top_p < 1:
        arguments["top_p"] = sampling.top_p
    if sampling.top_k:
        arguments["top_k"] = sampling.top_k
    if sampling.presence_penalty:
        arguments["presence_penalty"] = sampling.presence_penalty
    tools = json.loads(conversation.template_args.tools)
    if tools:
        arguments |= {"tools": tools, "tool_choice": tool_choice}
    if sampling.json_schema is not None:
        schema = {"name": "reply", "schema": json.loads(sampling.json_schema)}
        arguments["response_format"] = {"type": "json_schema", "json_schema": schema}
    return arguments


def _message_from(reply: Any) -> Message:
    parts: list[Part] = []
    if getattr(reply, "reasoning_content", None):
        parts.append(Reasoning(reply.reasoning_content))
    if reply.content:
        parts.append(Text(reply.content))
    for call in reply.tool_calls or ():
        arguments = call.function.arguments or "{}"
        json.loads(arguments)  # Arguments that are not JSON are the provider's fault, and must not reach the harness.
        parts.append(ToolCall(call.id, call.function.name, arguments))
    return Message("assistant", tuple(parts))


@functools.cache
def _litellm() -> Any:
    """Import litellm, which takes seconds, and by default fetches a price list."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True
    return litellm
