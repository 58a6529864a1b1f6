"""Rendering only the end of a long conversation, where that gives the same text as rendering all of it.

The window is the conversation's opening, a made-up probe exchange and the latest real exchange. It is rendered without
the new messages and with them. The probe exchange stands for all that was left out: if it comes out the same both
times, so would the real history, and the difference between the two renderings is what the prompt gains.
"""

import functools
import json
from dataclasses import dataclass

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.probes import call, reply, result
from longrein.tokenizer_alignment.template import TemplateMessage, TemplateVariables
from longrein.tokenizer_alignment.vocabulary import shared_length
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Reasoning, Text

_END_OF_PROBE = "window 7f3a9c"
_PROBE_CALL_ID = "window000"
_TRIALS = ((0, 0, 0, 1, 1, 0, 1, 2, 0, 1, 0, 0, 1), (1, 2, 1, 1, 0, 0, 1, 1, 0, 1, 1))
"""Conversations to try a window on, each as the number of tool calls in each of its exchanges."""


@dataclass(frozen=True, kw_only=True)
class TextChange:
    """A new rendering, as a change to the old one."""

    kept: int
    """How many of the old rendering's first characters stay."""
    tail: str
    """The text that follows those."""

    def applied_to(self, old_text: str) -> str:
        """Return the whole new rendering."""
        return old_text[: self.kept] + self.tail


def window(model: ChatModel, opening: list[TemplateMessage], latest: list[TemplateMessage]) -> list[TemplateMessage]:
    """Make the short conversation that stands for a long one, from its opening and its latest exchange."""
    return [*opening, *_probe_exchange(model), *latest]


def change_through_window(
    model: ChatModel,
    window_messages: list[TemplateMessage],
    new_messages: list[TemplateMessage],
    variables: TemplateVariables,
    old_text: str,
) -> TextChange | None:
    """Find how new messages change the real rendering, `old_text`. Return None if the window cannot tell."""
    try:
        before = model.render(window_messages, variables)
        after = model.render(window_messages + new_messages, variables)
    except RequestError:
        return None
    unchanged = shared_length(before, after)
    rewritten = before[unchanged:]
    if before.find(_END_OF_PROBE, 0, unchanged) < 0 or not old_text.endswith(rewritten):
        return None
    return TextChange(kept=len(old_text) - len(rewritten), tail=after[unchanged:])


@functools.lru_cache(64)
def window_is_exact(model: ChatModel, template_kwargs: str) -> bool:
    """Try the window against whole renderings. It fails where a template numbers calls, or marks the first result."""
    variables = {**json.loads(template_kwargs), "tools": probes.TOOLS if model.traits.has_calls else None}
    return all(_passes_trial(model, variables, call_counts) for call_counts in _TRIALS)


def _passes_trial(model: ChatModel, variables: TemplateVariables, call_counts: tuple[int, ...]) -> bool:
    convert = model.traits.to_template_message
    opening = [convert(Message.of_text("system", "probe rule")), convert(probes.QUESTION)]
    history = opening
    latest: list[TemplateMessage] = []
    old_text = ""
    for number, call_count in enumerate(call_counts):
        exchange = _trial_exchange(number, call_count if model.traits.has_calls else 0)
        new_messages = [convert(message) for message in exchange]
        try:
            whole_text = model.render(history + new_messages, variables)
        except RequestError:
            continue
        if len(history) > len(opening) + len(latest):
            change = change_through_window(model, window(model, opening, latest), new_messages, variables, old_text)
            if change is not None and change.applied_to(old_text) != whole_text:
                return False
        history = history + new_messages
        latest = new_messages
        old_text = whole_text
    return True


def _trial_exchange(number: int, call_count: int) -> list[Message]:
    thought = Reasoning(f"thought {number}")
    if call_count == 0:
        return [reply(thought, Text(f"text {number}")), Message.of_text("user", f"question {number}")]
    calls = [call(f"value {number} {index}", f"trial{number:02}{index:02}") for index in range(call_count)]
    results = [result(f"result {tool_call.id}", tool_call.id) for tool_call in calls]
    return [reply(thought, *calls), *results]


@functools.lru_cache(16)
def _probe_exchange(model: ChatModel) -> list[TemplateMessage]:
    if model.traits.has_calls:  # With no text beside the call, which some templates refuse.
        messages = [reply(probes.THOUGHT, call(call_id=_PROBE_CALL_ID)), result(_END_OF_PROBE, _PROBE_CALL_ID)]
    else:
        messages = [reply(probes.THOUGHT, probes.TEXT), Message.of_text("user", _END_OF_PROBE)]
    return [model.traits.to_template_message(message) for message in messages]
