"""The opening of a tool call, as the model's own template writes it, for a request that demands one."""

import json
from typing import Any

import regex

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.call_reader import new_call_id
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.reply_trials import turn_in
from longrein.tokenizer_alignment.vocabulary import shared_length, unescape
from longrein.types.errors import RequestError
from longrein.types.messages import Message, ToolCall

_NAME = "probe_forced"


def call_opening(model: ChatModel, variables: dict[str, Any], prompt_end: str, function: dict[str, Any] | None) -> str:
    """Writes a call up to where its name goes. Given a tool's `function`, it writes that name and what ends it."""
    style = model.format.style
    assert style is not None
    call_id = style.id.format(name=_NAME) if style.id else new_call_id()
    asked = model.try_render([probes.QUESTION], **variables)

    def written(arguments: dict[str, str]) -> str:
        made = probes.reply(ToolCall(call_id, _NAME, json.dumps(arguments)))
        answered = model.try_render([probes.QUESTION, made, Message("tool", call_id=call_id, name=_NAME)], **variables)
        turn = turn_in(asked, answered)
        if answered.startswith(asked):
            return turn
        # The template writes an old turn without the generation prompt's opening, such as `<think>`.
        opening = regex.search(style.open, turn)
        return model.format.to_answer(prompt_end) + turn[opening.start() :] if opening else ""

    bare, full = written({}), written({probes.KEY: probes.VALUE})
    if _NAME not in full:
        raise RequestError("tool_choice cannot be honoured with this model's chat template.", param="tool_choice")
    if function is None:
        return full.partition(_NAME)[0]
    common = full[: shared_length(bare, full)]
    # A brace or a bracket would be cut off from the characters that the model usually writes in one token with it.
    opening = common.rstrip("{<| ")
    if opening.endswith(_NAME):  # The model could go on with the name, and so call another tool.
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and parameters.get("required"):
            opening = full.partition(probes.KEY)[0]
        else:
            opening = common if common.endswith("{") else opening + "\n"
    return opening.replace(_NAME, model.vocabulary.escape(unescape(function["name"])))
