"""Promise 2, checked from outside: a stored prompt against transformers' own rendering of its request."""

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


def wrong_prompts(
    model: ChatModel, episode: EpisodeRecord, tree: TokenTree, policy: str | None = None
) -> Iterator[tuple[Turn, str]]:
    """Each turn whose prompt is not what the harness sent, with the text where they part."""
    history, vocabulary = History("sent"), model.vocabulary
    for turn in tree.turns_of(policy):
        if turn.request.raw or turn.hosted:
            continue
        node = history.find(tree.conversation(turn))
        history.record(node, turn)
        # A prefill is the start of the reply, which `tool_choice` asked for.
        prompt = tree.prompt(turn)[: turn.prompt_length - len(turn.prefill)]
        expected, actual = _render(model, node, episode.opened), vocabulary.decode(prompt)
        own = [vocabulary.decode(step.sampled_turn.body) for step in node.since() if step.sampled_turn is not None]
        # Some tokenizers normalise text or add spaces, and then no ids at all decode to the rendering itself.
        problem = _difference(model, expected, actual, own) and _difference(
            model,
            vocabulary.decode(vocabulary.tokenizer.encode(expected, add_special_tokens=False).ids),
            actual,
            own,
        )
        if problem:
            yield turn, problem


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


def _difference(model: ChatModel, expected: str, actual: str, own: list[str]) -> str | None:
    """The two may differ only inside the model's own turns, which `actual` must then have as they were sampled."""
    at_expected = at_actual = 0
    waiting = iter(own)
    while expected[at_expected:] != actual[at_actual:]:
        same = shared_length(expected[at_expected:], actual[at_actual:])
        # The two may part inside a control token that begins alike in both.
        controls = model.vocabulary.control_pattern.finditer(actual, at_actual, at_actual + same + 100)
        same = next((m.start() - at_actual for m in controls if m.start() < at_actual + same < m.end()), same)
        at_expected, at_actual = at_expected + same, at_actual + same
        end = next((end for text in waiting if (end := _end_of(model, text, actual, at_actual)) is not None), None)
        if end is not None:
            # An own turn may hold enders of its own, between its parts.
            inner = len(model.end_of_turn_pattern.findall(actual, at_actual, end))
            enders = [match.start() for match in model.end_of_turn_pattern.finditer(expected, at_expected)]
            if len(enders) > inner:
                at_expected, at_actual = enders[inner], end
                continue
        want, got = expected[at_expected : at_expected + 60], actual[at_actual : at_actual + 60]
        return f"at character {at_actual} the template gives {want!r}, but the model saw {got!r}"
    return None


def _end_of(model: ChatModel, sampled: str, prompt: str, inside: int) -> int | None:
    """Where a sampled turn ends, if the prompt has it around an offset and followed by an ender."""
    start = prompt.find(sampled, max(0, inside - len(sampled)), inside + len(sampled))
    while start >= 0:
        if model.end_of_turn_pattern.match(prompt, start + len(sampled)):
            return start + len(sampled)
        start = prompt.find(sampled, start + 1, inside + len(sampled))
    return None
