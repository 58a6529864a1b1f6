"""A request's tools and template arguments, and the run's, in the form that one model's chat template takes.

A turn stores the result, so `audit` and exports need to know nothing of this.
"""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from longrein.telemetry.logs import warn_once
from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.arguments import argument_names
from longrein.tokenizer_alignment.template import ChatTemplate
from longrein.tokenizer_alignment.thinking import EFFORTS, Arguments, Thinking
from longrein.tokenizer_alignment.tool_defaults import ToolDefaults
from longrein.types.errors import LongreinError, RequestError, suggest
from longrein.types.messages import Conversation, TemplateArgs

_SWITCH, _EFFORT = "enable_thinking", "reasoning_effort"
"""The two arguments that mean the same on every model."""
_RESERVED = frozenset(
    {"self", "template", "chats", "messages", "tools", "add_generation_prompt", "prompting"}
    | {"strftime_now", "raise_exception", "namespace"}
)
"""The names that Longrein itself gives a template."""


class TemplateSettings:
    def __init__(self, template: ChatTemplate, fixed: Mapping[str, Any], *, reasons: bool) -> None:
        """`fixed` are the run's arguments, which win over a request's. `reasons` says whether the model can reason."""
        self._template = template
        self._source = template.source
        self._reasons = reasons
        self._fixed = dict(fixed)
        self._check_fixed()

    @functools.cached_property
    def thinking(self) -> Thinking:
        return Thinking.probe(self._render, self._source)

    @functools.cached_property
    def _tool_defaults(self) -> ToolDefaults:
        return ToolDefaults.probe(lambda tools: self._render({"tools": tools}))

    def _render(self, arguments: Arguments) -> str:
        """The prompt for one question, or "" if the template refuses the arguments."""
        return probes.attempt(self._template, [probes.QUESTION.as_chat()], **arguments)

    def applied_to(self, conversation: Conversation) -> Conversation:
        asked = conversation.template_args
        arguments = self._arguments(msgspec.json.decode(asked.template_kwargs))
        return Conversation(conversation.messages, TemplateArgs(self._tools(asked.tools), _compact(arguments)))

    def _tools(self, asked: str) -> str:
        if asked == TemplateArgs().tools or not self._tool_defaults.may_change(asked):
            return asked
        return _compact(list(map(self._tool_defaults.fill, msgspec.json.decode(asked))))

    def _arguments(self, asked: Arguments) -> Arguments:
        if reserved := asked.keys() & _RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs")
        fixed = self._translated(self._fixed)
        if {_wants_thinking(self._fixed), _wants_thinking(asked)} == {True, False}:
            warn_once("A request and the run's chat_template_kwargs disagree on thinking. The run's setting is used.")
            asked = {name: value for name, value in asked.items() if name not in (_SWITCH, _EFFORT)}
        own = self._translated(asked)
        for name, value in fixed.items():
            if own.get(name, value) != value:
                warn_once(f"A request asks for another {name} than the run's chat_template_kwargs, which are used.")
        return own | fixed

    def _translated(self, given: Arguments) -> Arguments:
        """An argument under the template's own name wins over what the two common ones are translated to."""
        thinks, effort = _wants_thinking(given), given.get(_EFFORT)
        own = {name: value for name, value in given.items() if name not in (_SWITCH, _EFFORT)}
        if _SWITCH in self._source and given.get(_SWITCH) is not None:
            own[_SWITCH] = thinks
        if effort is not None and effort not in EFFORTS:
            if _EFFORT not in self._source or (isinstance(effort, str) and self._is_no_level(effort)):
                raise RequestError(
                    f"{_EFFORT} cannot be {effort!r:.80}. Use one of {', '.join(EFFORTS)}.", param=_EFFORT
                )
            own[_EFFORT], effort = effort, None
        if thinks is None:
            return own
        if not thinks:
            return self._without_thinking() | own
        if effort and not self.thinking.efforts:
            warn_once("A request sets a reasoning effort, and this model's chat template has no levels of effort.")
        return self.thinking.on | (self.thinking.for_effort(effort) if effort else {}) | own

    def _is_no_level(self, effort: str) -> bool:
        """Whether a word that no API has is not one of the template's own either."""
        return f'"{effort}"' not in self._source and f"'{effort}'" not in self._source

    def _without_thinking(self) -> Arguments:
        if self.thinking.off or not self._reasons:
            return self.thinking.off
        outcome = "It gets its lowest effort" if self.thinking.efforts else "It may still reason"
        warn_once(f"A request turns thinking off, and this model's chat template has no way to do so. {outcome}.")
        return self.thinking.for_effort("none")

    def _check_fixed(self) -> None:
        if not self._fixed:
            return
        thinking, usable = self.thinking, argument_names(self._template.syntax_tree()) - _RESERVED - {_EFFORT}
        usable |= {_SWITCH} if thinking.off else set()
        usable |= {_EFFORT} if thinking.efforts or (thinking.off and self._fixed.get(_EFFORT) == "none") else set()
        for name in self._fixed:
            if name not in usable:
                hint = suggest(name, sorted(usable)) if usable else "It takes no arguments."
                raise LongreinError(f"chat_template_kwargs.{name}: this model's chat template does not use it. {hint}")
        try:
            if _wants_thinking(self._fixed) is False and not thinking.off:
                raise RequestError("this model's chat template has no way to turn thinking off.")
            if not self._render(self._translated(self._fixed)):
                raise RequestError(f"this model's chat template refuses {_compact(self._fixed)}.")
        except RequestError as error:
            raise LongreinError(f"chat_template_kwargs: {error}") from error


def _wants_thinking(arguments: Arguments) -> bool | None:
    """None if they do not say. An effort turns thinking on, unless it is "none" or the switch says otherwise."""
    switch, effort = arguments.get(_SWITCH), arguments.get(_EFFORT)
    if switch is not None and not isinstance(switch, bool):
        raise RequestError(f"{_SWITCH} must be true or false, not {switch!r:.80}.", param="chat_template_kwargs")
    if switch is None and effort in EFFORTS:
        return bool(effort != "none")
    return switch


def _compact(value: Any) -> str:
    return msgspec.json.encode(value).decode()
