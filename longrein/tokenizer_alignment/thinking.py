"""Thinking on or off, and an effort, as the arguments that one chat template takes for them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from longrein.tokenizer_alignment.template import TemplateVariables

QuestionRenderer = Callable[[TemplateVariables], str]
"""A function that gives the prompt for one question under some arguments, or "" if the template refuses them."""

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The levels that the APIs have, from least to most."""
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning": (True, False),
    "disable_reasoning": (False, True),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
}
"""The arguments that templates have for thinking, each with its value for on and for off."""
_EFFORT_ARGUMENTS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_EFFORT_FLAGS = {"low_effort": "low", "medium_effort": "medium"}
"""Arguments that each select one level below the model's usual one."""
_SYNONYMS = {"no_think": "none"}
_NO_LEVEL = "probe_effort"


@dataclass(frozen=True, kw_only=True)
class ThinkingArguments:
    """The arguments that control thinking in one template. Each is empty if the template has nothing for it."""

    on: TemplateVariables
    off: TemplateVariables
    efforts: dict[str, TemplateVariables]
    """What selects each level that the template has, from least to most. "none" is not among them."""

    @classmethod
    def probe(cls, render: QuestionRenderer, source: str) -> Self:
        """Find the arguments that change what a template renders."""
        for name, (on_value, off_value) in _SWITCHES.items():
            if name in source and _differ(render({name: on_value}), render({name: off_value})):
                return cls._with_switch(render, source, on={name: on_value}, off={name: off_value})
        efforts = _probe_efforts(render, source)
        off = efforts.pop("none", {})
        is_off_by_default = bool(off and efforts) and render(off) == render({})
        return cls(on=_nearest(efforts, "medium") if is_off_by_default else {}, off=off, efforts=efforts)

    @classmethod
    def _with_switch(
        cls, render: QuestionRenderer, source: str, *, on: TemplateVariables, off: TemplateVariables
    ) -> Self:
        efforts = _probe_efforts(lambda arguments: render(on | arguments), source)
        efforts.pop("none", None)
        return cls(on=on, off=off, efforts=efforts)

    def for_effort(self, effort: str) -> TemplateVariables:
        """Return the arguments for the template's nearest level, or none if it has no levels."""
        return _nearest(self.efforts, effort) if self.efforts else {}


def _nearest(efforts: dict[str, TemplateVariables], wanted: str) -> TemplateVariables:
    """Return the arguments of the nearest level. Of two that are as near, take the higher."""
    level = min(reversed(efforts), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)))
    return efforts[level]


def _differ(first: str, second: str) -> bool:
    return bool(first and second) and first != second


def _probe_efforts(render: QuestionRenderer, source: str) -> dict[str, TemplateVariables]:
    for name in _EFFORT_ARGUMENTS:
        levels = _levels_of(name, render, source) if name in source else {}
        if levels:
            return {level: {name: levels[level]} for level in EFFORTS if level in levels}
    for name, level in _EFFORT_FLAGS.items():
        if name in source and _differ(render({name: True}), render({name: False})):
            return {level: {name: True}, "high": {name: False}}
    return {}


def _levels_of(name: str, render: QuestionRenderer, source: str) -> dict[str, str]:
    """Find the levels that one argument takes, each with the template's word for it."""
    prompts = {word: render({name: word}) for word in (*EFFORTS, *_SYNONYMS)}
    prompt_for_unknown = render({name: _NO_LEVEL})
    words = {word for word, prompt in prompts.items() if prompt}
    if prompt_for_unknown:  # The template takes any word, so only its source shows which of them mean something.
        quoted = {word for word in words if re.search(f"""["']{word}["']""", source)}
        if _NO_LEVEL in prompt_for_unknown:  # It prints the word. Such models were trained on these three.
            words = (quoted - {"none"}) | {"low", "medium", "high"}
        else:
            words = {word for word in quoted if word != "none" or prompts[word] != prompt_for_unknown}
            if all(prompts[word] != prompt_for_unknown for word in words):  # Its default is a level with no name.
                words.add("low" if "high" in words else "high")
    if len({prompts[word] for word in words}) < 2:
        return {}
    return {_SYNONYMS.get(word, word): word for word in sorted(words)}
