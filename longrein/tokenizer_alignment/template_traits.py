"""What a template needs of its messages and what it would lose, learned by probing it once."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.probes import QUESTION, RESULT, TEXT, THOUGHT, call, reply, result
from longrein.tokenizer_alignment.template import ChatTemplate, TemplateMessage
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import FunctionTool, Message, Role

INSTRUCTION_ROLES: tuple[Role, ...] = ("system", "developer")
InstructionPlace = Literal["first", "second", "late"]
"""Where an instruction stands: at the top, among others at the top, or after the conversation has begun."""
ArgumentsForm = Literal["object", "string"]

_ARGUMENTS_FORMS: tuple[ArgumentsForm, ...] = ("object", "string")
_TEXT_BESIDE_CALL = "text beside a call"
_CALLS_BESIDE_TEXT = "calls beside text"
_LATER_CALLS = "calls after the first"
_RULE = "probe rule"
_OPENING = Message.of_text("system", "probe opening")
_FOLLOW_UP = Message.of_text("user", "probe more")


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """The ways in which one chat template differs from others.

    `probe` learns them by rendering made-up conversations. `to_template_message` and `arrange` then put real messages
    in the form that the template takes, so that it drops nothing unnoticed.
    """

    arguments: ArgumentsForm | None = "object"
    """The form in which the template takes a call's arguments, or None if it does not show calls."""
    call_error: str | None = None
    """The template's error on a call, if it has code for calls that does not run."""
    null_content: bool = False
    """Whether the template shows a call only if the message's content is null."""
    reasoning_keys: tuple[str, ...] = ("reasoning_content", "thinking")
    """The keys under which a message has its reasoning. transformers fills these two, and some read a third."""
    refuses_crowded_calls: bool = False
    """Whether the template raises on a message that has reasoning, text and a call."""
    shows_tools: bool = False
    shows_results: bool = False
    calls_need_tools: bool = False
    """Whether the template leaves calls out when the request has no tools, as a model's `default` one may."""
    instructions: frozenset[tuple[Role, InstructionPlace]] = frozenset()
    """The places at which the template shows a system or developer message."""
    moves_instructions: bool = False
    """Whether the template moves a late instruction to the top."""
    alternates: bool = False
    """Whether the template refuses or drops a second user message in a row."""
    loses: frozenset[str] = frozenset()
    """The parts of an assistant message with calls that the template leaves out."""

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        """Learn a template's traits, or raise if it cannot show even a plain conversation."""
        plain_chat = [QUESTION, reply(TEXT), Message.of_text("user", "more")]
        try:
            rendered = template.render([message.as_chat() for message in plain_chat], {})
        except RequestError as error:
            raise LongreinError(f"This chat template cannot render a plain conversation. {error}") from error
        if QUESTION.text not in rendered or TEXT.text not in rendered:
            raise LongreinError("This chat template leaves out plain text. Give another with --chat-template.")
        traits = cls()._probe_call_form(template)
        traits = traits._probe_calls(template)
        traits = traits._probe_reasoning(template)
        return traits._probe_roles(template)

    @property
    def has_calls(self) -> bool:
        """Whether the template shows both tool calls and their results."""
        return self.arguments is not None and self.shows_results

    def to_template_message(self, message: Message) -> TemplateMessage:
        """Convert one message to the form that the template takes."""
        converted = message.as_chat()
        reasoning = converted.pop("reasoning_content", "")
        calls = converted.get("tool_calls", ())
        if calls and reasoning and self.refuses_crowded_calls:
            reasoning = "\n\n".join(filter(None, [reasoning, converted["content"]]))
            converted["content"] = ""
        if reasoning:
            converted |= dict.fromkeys(self.reasoning_keys, reasoning)
        if calls and self.null_content:
            converted["content"] = converted["content"] or None
        if self.arguments == "object":
            for tool_call in calls:
                tool_call["function"]["arguments"] = _as_object(tool_call["function"]["arguments"])
        return converted

    def arrange(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Give each instruction a role under which the template shows it, and join what it cannot keep apart."""
        arranged: list[TemplateMessage] = []
        for message in messages:
            role = message["role"]
            joins_previous = False
            if role in INSTRUCTION_ROLES:
                place = _place_after(arranged)
                role = self._shown_role(role, place)
                joins_previous = role == "user" and place == "second"
            if self.alternates and role == "user" and arranged and arranged[-1]["role"] == "user":
                joins_previous = True
            if joins_previous:
                arranged[-1] = {**arranged[-1], "content": f"{arranged[-1]['content']}\n\n{message['content']}"}
            elif role != message["role"]:
                arranged.append({**message, "role": role})
            else:
                arranged.append(message)
        return arranged

    def lost_from(self, message: Message) -> frozenset[str]:
        """Name the parts of a message that the template leaves out. Raise if that is all of it."""
        calls = message.calls
        if (calls and self.arguments is None) or (message.role == "tool" and not self.shows_results):
            raise RequestError(
                f"This model's chat template would leave out the {'tool calls' if calls else 'tool results'} in this "
                "conversation. Send them as text, or use a template that has tools.",
                param="messages",
            )
        at_risk = set()
        if calls and message.text.strip():
            at_risk |= {_TEXT_BESIDE_CALL, _CALLS_BESIDE_TEXT}
        if len(calls) > 1:
            at_risk.add(_LATER_CALLS)
        return self.loses & at_risk

    def check_shown(self, messages: list[TemplateMessage], tools: list[FunctionTool] | None) -> None:
        """Raise if the template would leave out a conversation's calls because the request has no tools."""
        if self.calls_need_tools and not tools and any("tool_calls" in message for message in messages):
            raise RequestError(
                "This model's chat template would leave out the tool calls in this conversation, since the request "
                'has no `tools`. Send them too, with `tool_choice` "none" if the model is to call none.',
                param="tools",
            )

    def _shown_role(self, role: Role, place: InstructionPlace) -> Role:
        if (role, place) in self.instructions:
            return role
        return "system" if ("system", place) in self.instructions else "user"

    def _try(self, template: ChatTemplate, *messages: Message, with_tools: bool = True) -> str:
        converted = [self.to_template_message(message) for message in messages]
        return template.try_render(converted, {"tools": probes.TOOLS if with_tools else None})

    def _probe_call_form(self, template: ChatTemplate) -> Self:
        """Find the form of a call that comes out right."""
        # The wrong form can also come out as a Python dict, or as JSON inside a JSON string.
        wrong_renderings = (f"{{'{probes.KEY}': '{probes.VALUE}'", f'\\"{probes.VALUE}\\"')
        for null_content, form in itertools.product((False, True), _ARGUMENTS_FORMS):
            candidate = replace(self, arguments=form, null_content=null_content)
            rendered = candidate._try(template, QUESTION, reply(call()), RESULT)
            if probes.VALUE in rendered and not any(wrong in rendered for wrong in wrong_renderings):
                return candidate
        return replace(self, arguments=None, call_error=self._call_error(template))

    def _call_error(self, template: ChatTemplate) -> str | None:
        messages = [self.to_template_message(message) for message in (QUESTION, reply(call()), RESULT)]
        try:
            template.render(messages, {"tools": probes.TOOLS})
        except RequestError as error:
            return str(error.__cause__) if "tool_calls" in template.source else None
        return None

    def _probe_calls(self, template: ChatTemplate) -> Self:
        """Find which of the tools, the calls and the results are shown."""
        traits = replace(
            self,
            shows_tools=probes.DESCRIPTION in self._try(template, QUESTION),
            shows_results=RESULT.text in self._try(template, QUESTION, reply(call()), RESULT),
        )
        if self.arguments is None:
            return traits
        without_tools = self._try(template, QUESTION, reply(call()), RESULT, with_tools=False)
        calls_need_tools = bool(without_tools) and probes.VALUE not in without_tools
        return replace(traits, calls_need_tools=calls_need_tools, loses=self._probe_losses(template))

    def _probe_losses(self, template: ChatTemplate) -> frozenset[str]:
        losses = set()
        with_text = self._try(template, QUESTION, reply(TEXT, call()), RESULT)
        if with_text and TEXT.text not in with_text:
            losses.add(_TEXT_BESIDE_CALL)
        if with_text and probes.VALUE not in with_text:
            losses.add(_CALLS_BESIDE_TEXT)
        second = call("other value", "probe0001")
        with_two_calls = self._try(template, QUESTION, reply(call(), second), RESULT, result("other result", second.id))
        if with_two_calls and "other value" not in with_two_calls:
            losses.add(_LATER_CALLS)
        return frozenset(losses)

    def _probe_reasoning(self, template: ChatTemplate) -> Self:
        """Find the key under which reasoning is shown, and whether it can stand beside text and a call."""
        traits = self
        with_third_key = replace(self, reasoning_keys=(*self.reasoning_keys, "reasoning"))
        if not self._shows_reasoning(template) and with_third_key._shows_reasoning(template):
            traits = with_third_key
        crowded = traits._try(template, QUESTION, reply(THOUGHT, TEXT, call()), RESULT)
        uncrowded = traits._try(template, QUESTION, reply(THOUGHT, call()), RESULT)
        return replace(traits, refuses_crowded_calls=bool(uncrowded) and not crowded)

    def _shows_reasoning(self, template: ChatTemplate) -> bool:
        endings = [(reply(THOUGHT, call()), RESULT), (reply(THOUGHT, TEXT),)]
        return any(THOUGHT.text in self._try(template, QUESTION, *ending) for ending in endings)

    def _probe_roles(self, template: ChatTemplate) -> Self:
        """Find where instructions are shown, and whether two user messages can follow each other."""
        instructions = set[tuple[Role, InstructionPlace]]()
        moves_instructions = False
        for role in INSTRUCTION_ROLES:
            for place, conversations in self._conversations_with(Message.of_text(role, _RULE)).items():
                if not all(self._shows_all(template, conversation) for conversation in conversations):
                    continue
                instructions.add((role, place))
                if place == "late":
                    rendered = self._try(template, *conversations[-1])
                    moves_instructions |= rendered.find(_RULE) < rendered.find(TEXT.text)
        two_questions = self._try(template, QUESTION, _FOLLOW_UP, with_tools=False)
        return replace(
            self,
            instructions=frozenset(instructions),
            moves_instructions=moves_instructions,
            alternates=QUESTION.text not in two_questions or _FOLLOW_UP.text not in two_questions,
        )

    def _conversations_with(self, instruction: Message) -> dict[InstructionPlace, list[list[Message]]]:
        at_top = [[instruction, QUESTION]]
        if self.has_calls:
            at_top.append([instruction, QUESTION, reply(call()), RESULT])
        return {
            "first": at_top,
            "second": [[_OPENING, instruction, QUESTION]],
            "late": [[QUESTION, instruction], [_OPENING, QUESTION, reply(TEXT), instruction, _FOLLOW_UP]],
        }

    def _shows_all(self, template: ChatTemplate, conversation: list[Message]) -> bool:
        """Check that every message's text is rendered, with tools and, if the conversation needs none, without."""
        renderings = [self._try(template, *conversation)]
        if RESULT not in conversation:
            renderings.append(self._try(template, *conversation, with_tools=False))
        return all(message.text in rendered for rendered in renderings for message in conversation)


def _place_after(earlier: list[TemplateMessage]) -> InstructionPlace:
    if not earlier:
        return "first"
    return "second" if all(message["role"] in INSTRUCTION_ROLES for message in earlier) else "late"


def _as_object(arguments: str) -> Any:
    """Parse a call's arguments. What is no JSON object, as a harness may echo from elsewhere, goes under one key."""
    try:
        value = json.loads(arguments or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate is not text.
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
