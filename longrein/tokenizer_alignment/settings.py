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
from longrein.tokenizer_alignment.template import RESERVED_VARIABLES, ChatTemplate, TemplateVariables
from longrein.tokenizer_alignment.thinking import EFFORTS, ThinkingArguments
from longrein.tokenizer_alignment.tool_defaults import ToolDefaults
from longrein.types.errors import LongreinError, RequestError, suggest
from longrein.types.messages import Conversation, TemplateArgs

# The two arguments that mean the same on every model. They are translated to each template's own.
_SWITCH = "enable_thinking"
_EFFORT = "reasoning_effort"


class TemplateSettings:
    """The translation of requests' tools and `chat_template_kwargs` for one template, under the run's own arguments."""

    def __init__(self, template: ChatTemplate, run_arguments: Mapping[str, Any], *, can_reason: bool) -> None:
        """Raise if the template does not use one of `run_arguments`, which win over a request's."""
        self._template = template
        self._can_reason = can_reason
        self._run_arguments = dict(run_arguments)
        if run_arguments:
            self._check_run_arguments()

    @functools.cached_property
    def thinking(self) -> ThinkingArguments:
        """The template's own arguments for thinking and effort."""
        return ThinkingArguments.probe(self._render_question, self._template.source)

    def applied_to(self, conversation: Conversation) -> Conversation:
        """Return a conversation with the tools and arguments that the template is to get."""
        requested = conversation.template_args
        arguments = self._merged_arguments(msgspec.json.decode(requested.template_kwargs))
        template_args = TemplateArgs(tools=self._filled_tools(requested.tools), template_kwargs=_compact(arguments))
        return Conversation(conversation.messages, template_args)

    @functools.cached_property
    def _tool_defaults(self) -> ToolDefaults:
        return ToolDefaults.probe(lambda tools: self._render_question({"tools": tools}))

    def _render_question(self, arguments: TemplateVariables) -> str:
        return self._template.try_render([probes.QUESTION.as_chat()], arguments)

    def _filled_tools(self, tools_json: str) -> str:
        if tools_json == TemplateArgs().tools or not self._tool_defaults.may_change(tools_json):
            return tools_json
        return _compact([self._tool_defaults.fill(tool) for tool in msgspec.json.decode(tools_json)])

    def _merged_arguments(self, requested: TemplateVariables) -> TemplateVariables:
        reserved = requested.keys() & RESERVED_VARIABLES
        if reserved:
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs")
        from_run = self._translated(self._run_arguments)
        if {_wants_thinking(self._run_arguments), _wants_thinking(requested)} == {True, False}:
            warn_once("A request and the run's chat_template_kwargs disagree on thinking. The run's setting is used.")
            requested = _without_thinking_arguments(requested)
        from_request = self._translated(requested)
        for name, value in from_run.items():
            if from_request.get(name, value) != value:
                warn_once(f"A request asks for another {name} than the run's chat_template_kwargs, which are used.")
        return from_request | from_run

    def _translated(self, arguments: TemplateVariables) -> TemplateVariables:
        """Translate the two common arguments. One that is given under the template's own name wins over the result."""
        wants_thinking = _wants_thinking(arguments)
        effort = arguments.get(_EFFORT)
        passed_on = _without_thinking_arguments(arguments)
        if _SWITCH in self._template.source and arguments.get(_SWITCH) is not None:
            passed_on[_SWITCH] = wants_thinking
        if effort is not None and effort not in EFFORTS:
            self._check_unusual_effort(effort)
            passed_on[_EFFORT] = effort
            effort = None
        if wants_thinking is None:
            return passed_on
        if not wants_thinking:
            return self._thinking_off() | passed_on
        if not effort:
            return self.thinking.on | passed_on
        if not self.thinking.efforts:
            warn_once("A request sets a reasoning effort, and this model's chat template has no levels of effort.")
        return self.thinking.on | self.thinking.for_effort(effort) | passed_on

    def _check_unusual_effort(self, effort: Any) -> None:
        """Raise for an effort that no API has, unless it can be one of the template's own."""
        source = self._template.source
        is_unknown_word = isinstance(effort, str) and f'"{effort}"' not in source and f"'{effort}'" not in source
        if _EFFORT not in source or is_unknown_word:
            raise RequestError(f"{_EFFORT} cannot be {effort!r:.80}. Use one of {', '.join(EFFORTS)}.", param=_EFFORT)

    def _thinking_off(self) -> TemplateVariables:
        if self.thinking.off or not self._can_reason:
            return self.thinking.off
        outcome = "It gets its lowest effort" if self.thinking.efforts else "It may still reason"
        warn_once(f"A request turns thinking off, and this model's chat template has no way to do so. {outcome}.")
        return self.thinking.for_effort("none")

    def _check_run_arguments(self) -> None:
        arguments = self._run_arguments
        usable = argument_names(self._template.syntax_tree) - RESERVED_VARIABLES - {_EFFORT}
        if self.thinking.off:
            usable.add(_SWITCH)
        if self.thinking.efforts or (self.thinking.off and arguments.get(_EFFORT) == "none"):
            usable.add(_EFFORT)
        for name in arguments:
            if name not in usable:
                hint = suggest(name, sorted(usable)) if usable else "It takes no arguments."
                raise LongreinError(f"chat_template_kwargs.{name}: this model's chat template does not use it. {hint}")
        try:
            if _wants_thinking(arguments) is False and not self.thinking.off:
                raise RequestError("this model's chat template has no way to turn thinking off.")
            if not self._render_question(self._translated(arguments)):
                raise RequestError(f"this model's chat template refuses {_compact(arguments)}.")
        except RequestError as error:
            raise LongreinError(f"chat_template_kwargs: {error}") from error


def _wants_thinking(arguments: TemplateVariables) -> bool | None:
    """Read whether arguments turn thinking on, or return None if they do not say.

    An effort turns it on, unless the effort is "none" or the switch says otherwise.
    """
    switch = arguments.get(_SWITCH)
    effort = arguments.get(_EFFORT)
    if switch is not None and not isinstance(switch, bool):
        raise RequestError(f"{_SWITCH} must be true or false, not {switch!r:.80}.", param="chat_template_kwargs")
    if switch is None and effort in EFFORTS:
        return bool(effort != "none")
    return switch


def _without_thinking_arguments(arguments: TemplateVariables) -> TemplateVariables:
    return {name: value for name, value in arguments.items() if name not in (_SWITCH, _EFFORT)}


def _compact(value: Any) -> str:
    return msgspec.json.encode(value).decode()
