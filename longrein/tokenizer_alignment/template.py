"""A model's Jinja chat template, rendered by transformers."""

import functools
import re
from datetime import datetime
from typing import Any

import jinja2

from longrein.tokenizer_alignment.vocabulary import restore_marks
from longrein.types.errors import LongreinError, RequestError

TemplateMessage = dict[str, Any]
"""A message as templates take it."""
TemplateVariables = dict[str, Any]
"""What a template gets besides the messages, such as `tools` and `enable_thinking`."""

RESERVED_VARIABLES = frozenset(
    # What Longrein or transformers gives every template.
    {"messages", "tools", "add_generation_prompt", "strftime_now", "stopped_dates", "raise_exception", "namespace"}
    # The parameters of the functions that the variables pass through.
    | {"self", "conversations", "chat_template", "continue_final_message", "return_assistant_tokens_mask"}
)
"""The names that a request or a run cannot set."""

# transformers passes only plain data to a template, so a stopped clock goes in as a macro over a table of dates.
_STOPPED_CLOCK = (
    "{% macro strftime_now(pattern) %}"
    "{{ stopped_dates[pattern] if pattern in stopped_dates"
    " else raise_exception('strftime_now takes only a pattern that is written out in the template') }}"
    "{% endmacro %}\n"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)


def with_tool_use(default: str, tool_use: str) -> str:
    """Join a model's two named templates into one, which chooses between them as transformers does."""
    # Jinja drops the newline that ends a template and the one after a tag. The plus keeps the spaces before a tag.
    default = default.removesuffix("\n").removesuffix("\r")
    tool_use = tool_use.removesuffix("\n").removesuffix("\r")
    return f"{{% if tools is defined and tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


class ChatTemplate:
    """A chat template with the special tokens that it can name, such as `bos_token`."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        # Imported late, so that commands which load no model start quickly. This module of it needs no torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source = source
        self.special_tokens = special_tokens
        self._clock = _STOPPED_CLOCK if "strftime_now" in source else ""
        self._render: Any = functools.partial(render_jinja_template, chat_template=self._clock + source)
        try:
            self._render([])  # With no conversation, it only compiles.
        except jinja2.TemplateSyntaxError as error:
            line = error.lineno - self._clock.count("\n")
            raise LongreinError(f"The chat template is not valid Jinja: line {line}: {error.message}") from error
        self._defaults = {**special_tokens, **self.clock_at(0)}

    @functools.cached_property
    def syntax_tree(self) -> jinja2.nodes.Template:
        """The parsed source, for finding the variables and the strings in it."""
        # `{% generation %}` is a tag of transformers' own. It only labels text, so an empty `with` stands in for it.
        plain_jinja = _GENERATION_TAG.sub(r"\1with", self.source)
        return jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)

    def clock_at(self, moment: float) -> TemplateVariables:
        """Return the variables that stop the template's clock, so that midnight does not change an episode's prompt."""
        if not self._clock:
            return {}
        date = datetime.fromtimestamp(moment)
        return {"stopped_dates": {pattern: date.strftime(pattern) for pattern in self._date_patterns}}

    def render(
        self, messages: list[TemplateMessage], variables: TemplateVariables, *, add_generation_prompt: bool = True
    ) -> str:
        """Render a conversation, or raise a `RequestError` if the template refuses it."""
        try:
            [text], _ = self._render(
                [messages], add_generation_prompt=add_generation_prompt, **(self._defaults | variables)
            )
        except _REFUSALS as error:
            raise RequestError(f"The model's chat template refused this request: {error}", param="messages") from error
        return restore_marks(text)

    def try_render(
        self, messages: list[TemplateMessage], variables: TemplateVariables, *, add_generation_prompt: bool = True
    ) -> str:
        """Render a conversation, or return "" if the template refuses it."""
        try:
            return self.render(messages, variables, add_generation_prompt=add_generation_prompt)
        except RequestError:
            return ""

    @functools.cached_property
    def _date_patterns(self) -> list[str]:
        """Every string in the source that could be a pattern for `strftime_now`."""
        constants = [node.value for node in self.syntax_tree.find_all(jinja2.nodes.Const)]
        return [constant for constant in constants if isinstance(constant, str) and "%" in constant]
