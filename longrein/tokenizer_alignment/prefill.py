"""The opening of a tool call, as the model's own template writes it, for a request that demands one."""

import json
from typing import Any

import regex

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.call_reader import new_call_id
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.format_detection import text_from_reply_on
from longrein.tokenizer_alignment.template import TemplateVariables
from longrein.tokenizer_alignment.vocabulary import shared_length, unescape
from longrein.types.errors import RequestError
from longrein.types.messages import Message, ToolCall

_NAME = "probe_forced"


def call_opening(
    model: ChatModel, variables: TemplateVariables, prompt_end: str, function: dict[str, Any] | None
) -> str:
    """Write a call up to where its name goes. Given a tool's `function`, also write that name and what ends it."""
    style = model.format.call_style
    assert style is not None
    call_id = style.id.format(name=_NAME) if style.id else new_call_id()
    prompt = model.try_render([probes.QUESTION], variables)

    def rendered_call(arguments: dict[str, str]) -> str:
        reply = probes.reply(ToolCall(call_id, _NAME, json.dumps(arguments)))
        result = Message("tool", call_id=call_id, name=_NAME)
        answered = model.try_render([probes.QUESTION, reply, result], variables)
        turn = text_from_reply_on(prompt, answered)
        if answered.startswith(prompt):
            return turn
        # The template writes an old turn without the generation prompt's opening, such as `<think>`.
        if start := regex.search(style.open, turn):
            return model.format.to_answer(prompt_end) + turn[start.start() :]
        return ""

    without_arguments = rendered_call({})
    with_argument = rendered_call({probes.KEY: probes.VALUE})
    if _NAME not in with_argument:
        raise RequestError("tool_choice cannot be honoured with this model's chat template.", param="tool_choice")
    if function is None:
        return with_argument.partition(_NAME)[0]
    opening = _through_name(with_argument, without_arguments, function)
    return opening.replace(_NAME, model.vocabulary.escape(unescape(function["name"])))


def _through_name(with_argument: str, without_arguments: str, function: dict[str, Any]) -> str:
    """Cut a rendered call after its name, where the model is still free to give any arguments."""
    common = with_argument[: shared_length(without_arguments, with_argument)]
    # A brace or a bracket would be cut off from the characters that the model usually writes in one token with it.
    opening = common.rstrip("{<| ")
    if not opening.endswith(_NAME):
        return opening
    # The model could go on with the name, and so call another tool.
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and parameters.get("required"):
        return with_argument.partition(probes.KEY)[0]
    return common if common.endswith("{") else opening + "\n"
