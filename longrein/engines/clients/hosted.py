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


@dataclass(frozen=True)
class HostedReply:
    message: Message
    cut_short: bool
    prompt_tokens: int
    completion_tokens: int


def require_litellm(model: str) -> None:
    require("litellm", "litellm", f"Calling {model}")


async def ask_hosted(
    model: str, conversation: Conversation, sampling: Sampling, tool_choice: Any = "auto"
) -> HostedReply:
    """Keys and addresses come from litellm's own environment variables."""
    litellm = await asyncio.to_thread(_litellm)
    if conversation.template_args.template_kwargs != TemplateArgs().template_kwargs:
        warn_once(f"A request sets thinking, an effort or chat_template_kwargs. They are not passed on to {model}.")
    request = {"messages": [message.as_chat() for message in conversation.messages]}
    more: dict[str, Any] = {"max_tokens": sampling.max_tokens, "stop": list(sampling.stop) or None}
    if sampling.top_p < 1:
        more["top_p"] = sampling.top_p
    if sampling.top_k:
        more["top_k"] = sampling.top_k
    if sampling.presence_penalty:
        more["presence_penalty"] = sampling.presence_penalty
    if tools := json.loads(conversation.template_args.tools):
        more |= {"tools": tools, "tool_choice": tool_choice}
    if sampling.json_schema is not None:
        schema = {"name": "reply", "schema": json.loads(sampling.json_schema)}
        more["response_format"] = {"type": "json_schema", "json_schema": schema}
    try:
        response = await litellm.acompletion(model, **request, **more, temperature=sampling.temperature, num_retries=2)
        [choice] = response.choices
        calls = [ToolCall(c.id, c.function.name, c.function.arguments or "{}") for c in choice.message.tool_calls or ()]
        for call in calls:
            json.loads(call.arguments)
    except litellm.ContextWindowExceededError as error:
        words = f"prompt is too long: it is over this model's maximum context length. {error}"
        raise RequestError(words, code="context_length_exceeded", param="messages") from error
    except Exception as error:  # litellm's errors share no base class.
        raise Fault(f"The hosted model {model} failed: {error}") from error
    texts = ((Reasoning, getattr(choice.message, "reasoning_content", None)), (Text, choice.message.content))
    parts: list[Part] = [kind(text) for kind, text in texts if text]
    message, usage = Message("assistant", (*parts, *calls)), response.usage
    return HostedReply(message, choice.finish_reason == "length", usage.prompt_tokens, usage.completion_tokens)


@functools.cache
def _litellm() -> Any:
    """Importing it takes seconds, and by default fetches a price list."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True
    return litellm
