"""Rendering only the end of a long conversation, where that gives the same text as rendering all of it.

The window is the conversation's opening, a made-up exchange (the canary) and the latest real exchange. It is rendered
without the new messages and with them. The canary stands for all that was left out: if it comes out the same both
times, so would the real history, and the difference between the two renderings is what the prompt gains.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.probes import call, reply, result, said
from longrein.tokenizer_alignment.template import Chat, clock_at
from longrein.tokenizer_alignment.vocabulary import shared_length
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Reasoning, Text

_MARK = "canary 7f3a9c"
_TRIALS = ("tttcctcptcttc", "cpccttcctcc")
"""Conversations, an exchange to a letter: text, a call, or parallel calls."""


@dataclass(frozen=True)
class Change:
    """A new rendering: the first `kept` characters of the old one, then `tail`."""

    kept: int
    tail: str


def window_change(
    model: ChatModel, opening: list[Chat], latest: list[Chat], new: list[Chat], variables: dict[str, Any], old: str
) -> Change | None:
    """`old` is the real rendering without the new messages. None if the window cannot tell."""
    shown = [*opening, *canary(model), *latest]
    try:
        before, after = model.render(shown, variables), model.render(shown + new, variables)
    except RequestError:
        return None
    same = shared_length(before, after)
    if before.find(_MARK, 0, same) < 0 or not old.endswith(before[same:]):
        return None
    return Change(len(old) - (len(before) - same), after[same:])


@functools.lru_cache(16)
def canary(model: ChatModel) -> list[Chat]:
    if model.traits.has_calls:  # With no text beside the call, which some templates refuse.
        messages = [reply(probes.THOUGHT, call(call_id="canary000")), result(_MARK, "canary000")]
    else:
        messages = [reply(probes.THOUGHT, probes.TEXT), said("user", _MARK)]
    return list(map(model.traits.to_template_message, messages))


@functools.lru_cache(64)
def window_is_exact(model: ChatModel, template_kwargs: str) -> bool:
    """Some templates number their calls, or mark the first result. Trial conversations show that."""
    tools = probes.TOOLS if model.traits.has_calls else None
    variables = {**json.loads(template_kwargs), "tools": tools, "strftime_now": clock_at(0)}
    opening = list(map(model.traits.to_template_message, [said("system", "probe rule"), probes.QUESTION]))
    for trial in _TRIALS:
        chats, latest, old = opening, list[Chat](), ""
        for number, kind in enumerate(trial):
            new = list(map(model.traits.to_template_message, _exchange(kind if tools else "t", number)))
            try:
                whole = model.render(chats + new, variables)
            except RequestError:
                continue
            change = (
                window_change(model, opening, latest, new, variables, old)
                if len(chats) > len(opening) + len(latest)
                else None
            )
            if change is not None and old[: change.kept] + change.tail != whole:
                return False
            chats, latest, old = chats + new, new, whole
    return True


def _exchange(kind: str, number: int) -> list[Message]:
    thought = Reasoning(f"thought {number}")
    if kind == "t":
        return [reply(thought, Text(f"text {number}")), said("user", f"question {number}")]
    calls = [call(f"value {number} {i}", f"trial{number:02}{i:02}") for i in range(1 + (kind == "p"))]
    return [reply(thought, *calls), *(result(f"result {each.id}", each.id) for each in calls)]
