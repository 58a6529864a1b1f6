"""Checking that the model saw what the harness sent, by rendering each stored request with transformers."""

import json
import re
from collections.abc import Iterator
from datetime import datetime

from transformers.utils.chat_template_utils import render_jinja_template

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryNode
from longrein.tokenizer_alignment.vocabulary import shared_length
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.turns import Turn

# transformers takes no function as a variable, so the episode's date goes in as a macro.
_STOPPED_CLOCK = "{% macro strftime_now(pattern) %}{{ dates_then[pattern] }}{% endmacro %}\n"
_DATE_PATTERN = re.compile(r"""strftime_now\(\s*["']([^"']*)""")
_SHOWN_CHARACTERS = 60
_LONGEST_CONTROL_TOKEN = 100


def wrong_prompts(
    model: ChatModel, episode: EpisodeRecord, tree: TokenTree, policy: str | None = None
) -> Iterator[tuple[Turn, str]]:
    """Yield each turn whose prompt is not what the harness sent, with a description of the first difference."""
    history = History("sent")
    vocabulary = model.vocabulary
    for turn in tree.turns_of(policy):
        if turn.request.raw or turn.hosted:
            continue
        node = history.find(tree.conversation(turn))
        history.record(node, turn)
        expected = _render(model, node, episode.opened)
        # A prefill is the start of the reply, which `tool_choice` asked for.
        actual = vocabulary.decode(tree.prompt(turn)[: turn.prompt_length - len(turn.prefill)])
        sampled = [vocabulary.decode(step.sampled_turn.body) for step in node.since() if step.sampled_turn is not None]
        if _first_difference(model, expected, actual, sampled) is None:
            continue
        # Some tokenizers normalize text or add spaces, and then no ids at all decode to the rendering itself.
        normalized = vocabulary.decode(vocabulary.tokenizer.encode(expected, add_special_tokens=False).ids)
        difference = _first_difference(model, normalized, actual, sampled)
        if difference is not None:
            yield turn, difference


def _render(model: ChatModel, node: HistoryNode, moment: float) -> str:
    messages = model.traits.arrange([model.traits.to_template_message(step.shown) for step in node.since()])
    variables = {**model.template.special_tokens, **json.loads(node.template_args.template_kwargs)}
    opened = datetime.fromtimestamp(moment)
    rendered = render_jinja_template(
        [messages],
        tools=json.loads(node.template_args.tools),
        chat_template=_STOPPED_CLOCK + model.template.source,
        add_generation_prompt=True,
        dates_then={pattern: opened.strftime(pattern) for pattern in _DATE_PATTERN.findall(model.template.source)},
        **variables,
    )
    return str(rendered[0][0])


def _first_difference(model: ChatModel, expected: str, actual: str, sampled_turns: list[str]) -> str | None:
    """Describe the first difference between a rendering and a prompt that is not allowed, if there is one.

    They may differ only inside the model's own turns, which `actual` must then have exactly as they were sampled.
    After each such turn, the comparison goes on from its end-of-turn token.
    """
    expected_at = 0
    actual_at = 0
    unmatched_turns = iter(sampled_turns)
    while expected[expected_at:] != actual[actual_at:]:
        shared = shared_length(expected[expected_at:], actual[actual_at:])
        shared = _start_of_control_token(model, actual, actual_at, actual_at + shared) - actual_at
        expected_at += shared
        actual_at += shared

        actual_end = _end_of_sampled_turn(model, unmatched_turns, actual, actual_at)
        if actual_end is not None:
            # A sampled turn may hold end-of-turn tokens between its parts, and those are passed over.
            inner_ends = len(model.end_of_turn_pattern.findall(actual, actual_at, actual_end))
            expected_ends = [match.start() for match in model.end_of_turn_pattern.finditer(expected, expected_at)]
            if len(expected_ends) > inner_ends:
                expected_at = expected_ends[inner_ends]
                actual_at = actual_end
                continue
        rendered = expected[expected_at : expected_at + _SHOWN_CHARACTERS]
        seen = actual[actual_at : actual_at + _SHOWN_CHARACTERS]
        return f"at character {actual_at} the template gives {rendered!r}, but the model saw {seen!r}"
    return None


def _start_of_control_token(model: ChatModel, text: str, search_from: int, offset: int) -> int:
    """Move an offset that is inside a control token to that token's start. Two different ones may begin alike."""
    for match in model.vocabulary.control_pattern.finditer(text, search_from, offset + _LONGEST_CONTROL_TOKEN):
        if match.start() < offset < match.end():
            return match.start()
    return offset


def _end_of_sampled_turn(model: ChatModel, sampled_turns: Iterator[str], prompt: str, offset: int) -> int | None:
    """Take turns until one lies around the offset and is followed by an end-of-turn token. Return where it ends."""
    for sampled in sampled_turns:
        start = prompt.find(sampled, max(0, offset - len(sampled)), offset + len(sampled))
        while start >= 0:
            end = start + len(sampled)
            if model.end_of_turn_pattern.match(prompt, end):
                return end
            start = prompt.find(sampled, start + 1, offset + len(sampled))
    return None
