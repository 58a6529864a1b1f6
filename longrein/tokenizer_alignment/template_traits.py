"""What a template needs of its messages and what it would lose, learned by probing it once."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.probes import QUESTION, RESULT, TEXT, THOUGHT, call, reply, result, said
from longrein.tokenizer_alignment.template import Chat, ChatTemplate, clock_at
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Message, Role

INSTRUCTING: tuple[Role, ...] = ("system", "developer")
Place = Literal["first", "second", "late"]
"""Where an instruction stands: at the top, among others at the top, or after the conversation has begun."""


@dataclass(frozen=True)
class TemplateTraits:
    arguments: Literal["object", "string"] | None = "object"
    """The form in which it takes a call's arguments. None if it does not show calls."""
    call_error: str | None = None
    """How it fails on a call, if it has code for calls that does not run."""
    null_content: bool = False
    """Whether it shows a call only if the message's content is null."""
    reasoning_keys: tuple[str, ...] = ("reasoning_content", "thinking")
    """transformers gives a template these two. Some read a third."""
    refuses_crowded_calls: bool = False
    """Whether it raises on a message that has reasoning, text and a call."""
    shows_tools: bool = False
    shows_results: bool = False
    calls_need_tools: bool = False
    """Whether it leaves calls out when the request has no tools, as a model's `default` template may."""
    instructions: frozenset[tuple[Role, Place]] = frozenset()
    """The places at which it shows a system or developer message."""
    moves_instructions: bool = False
    """Whether it moves a late one to the top."""
    alternates: bool = False
    """Whether it refuses or drops a second user message in a row."""
    loses: frozenset[str] = frozenset()
    """The parts of an assistant message with calls that it leaves out."""

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        try:
            plain = template.render([m.as_chat() for m in (QUESTION, reply(TEXT), said("user", "more"))], _CLOCK)
        except RequestError as error:
            raise LongreinError(f"This chat template cannot render a plain conversation. {error}") from error
        if QUESTION.text not in plain or TEXT.text not in plain:
            raise LongreinError("This chat template leaves out plain text. Give another with --chat-template.")
        return cls()._probe_calls(template)._probe_reasoning(template)._probe_roles(template)

    @property
    def has_calls(self) -> bool:
        return self.arguments is not None and self.shows_results

    def to_template_message(self, message: Message) -> Chat:
        """One message, as the template takes it."""
        chat = message.as_chat()
        reasoning, calls = chat.pop("reasoning_content", ""), chat.get("tool_calls", ())
        if calls and reasoning and self.refuses_crowded_calls:
            reasoning, chat["content"] = "\n\n".join(filter(None, [reasoning, chat["content"]])), ""
        if reasoning:
            chat |= dict.fromkeys(self.reasoning_keys, reasoning)
        if calls and self.null_content:
            chat["content"] = chat["content"] or None
        for each in calls if self.arguments == "object" else ():
            each["function"]["arguments"] = _as_object(each["function"]["arguments"])
        return chat

    def arrange(self, chats: list[Chat]) -> list[Chat]:
        """Gives each instruction a role under which the template shows it, and joins what it cannot keep apart."""
        arranged: list[Chat] = []
        for chat in chats:
            role, join = chat["role"], False
            if role in INSTRUCTING:
                leading = all(other["role"] in INSTRUCTING for other in arranged)
                place: Place = "first" if not arranged else "second" if leading else "late"
                role = next((r for r in (role, "system") if (r, place) in self.instructions), "user")
                join = role == "user" and place == "second"
            if join or (self.alternates and role == "user" and arranged and arranged[-1]["role"] == "user"):
                arranged[-1] = {**arranged[-1], "content": f"{arranged[-1]['content']}\n\n{chat['content']}"}
            else:
                arranged.append(chat if role == chat["role"] else {**chat, "role": role})
        return arranged

    def lost_from(self, message: Message) -> frozenset[str]:
        """What the template leaves out of a message. Raises if that is all of it."""
        calls = message.calls
        if (calls and self.arguments is None) or (message.role == "tool" and not self.shows_results):
            raise RequestError(
                f"This model's chat template would leave out the {'tool calls' if calls else 'tool results'} in this "
                "conversation. Send them as text, or use a template that has tools.",
                param="messages",
            )
        present = {"text beside a call", "calls beside text"} if calls and message.text.strip() else set()
        return self.loses & (present | ({"calls after the first"} if len(calls) > 1 else set()))

    def check_shown(self, chats: list[Chat], tools: list[Any] | None) -> None:
        if self.calls_need_tools and not tools and any("tool_calls" in chat for chat in chats):
            raise RequestError(
                "This model's chat template would leave out the tool calls in this conversation, since the request "
                'has no `tools`. Send them too, with `tool_choice` "none" if the model is to call none.',
                param="tools",
            )

    def _try(self, template: ChatTemplate, *messages: Message, tools: bool = True) -> str:
        return probes.attempt(
            template, list(map(self.to_template_message, messages)), tools=probes.TOOLS if tools else None
        )

    def _probe_calls(self, template: ChatTemplate) -> Self:
        found = replace(self, arguments=None)
        for null, form in itertools.product((False, True), ("object", "string")):
            candidate = replace(self, arguments=form, null_content=null)  # type: ignore[arg-type]
            text = candidate._try(template, QUESTION, reply(call()), RESULT)
            # The wrong form can also come out as a Python dict, or as JSON inside a JSON string.
            wrong_forms = (f"{{'{probes.KEY}': '{probes.VALUE}'", f'\\"{probes.VALUE}\\"')
            if probes.VALUE in text and not any(wrong in text for wrong in wrong_forms):
                found = candidate
                break
        beside = found._try(template, QUESTION, reply(TEXT, call()), RESULT)
        second = call("other value", "probe0001")
        both = found._try(template, QUESTION, reply(call(), second), RESULT, result("other result", second.id))
        lost = {
            "text beside a call": beside and TEXT.text not in beside,
            "calls beside text": beside and probes.VALUE not in beside,
            "calls after the first": both and "other value" not in both,
        }
        without_tools = found._try(template, QUESTION, reply(call()), RESULT, tools=False)
        return replace(
            found,
            call_error=None if found.arguments else self._call_error(template),
            calls_need_tools=bool(found.arguments and without_tools and probes.VALUE not in without_tools),
            shows_tools="probe purpose" in found._try(template, QUESTION),
            shows_results=RESULT.text in found._try(template, QUESTION, reply(call()), RESULT),
            loses=frozenset(part for part, gone in lost.items() if gone and found.arguments),
        )

    def _call_error(self, template: ChatTemplate) -> str | None:
        try:
            template.render(
                list(map(self.to_template_message, (QUESTION, reply(call()), RESULT))),
                {**_CLOCK, "tools": probes.TOOLS},
            )
        except RequestError as error:
            return str(error.__cause__) if "tool_calls" in template.source else None
        return None

    def _probe_reasoning(self, template: ChatTemplate) -> Self:
        endings = [(reply(THOUGHT, call()), RESULT), (reply(THOUGHT, TEXT),)]
        candidates = (self, replace(self, reasoning_keys=(*self.reasoning_keys, "reasoning")))
        found = next(
            (c for c in candidates if any(THOUGHT.text in c._try(template, QUESTION, *e) for e in endings)), self
        )
        crowded = found._try(template, QUESTION, reply(THOUGHT, TEXT, call()), RESULT)
        return replace(found, refuses_crowded_calls=not crowded and bool(found._try(template, QUESTION, *endings[0])))

    def _probe_roles(self, template: ChatTemplate) -> Self:
        shown, moves, rule, more = set[tuple[Role, Place]](), False, "probe rule", said("user", "probe more")
        for role in INSTRUCTING:
            instruction = said(role, rule)
            places: dict[Place, list[list[Message]]] = {
                "first": [
                    [instruction, QUESTION],
                    *([[instruction, QUESTION, reply(call()), RESULT]] * self.has_calls),
                ],
                "second": [[said("system", "probe opening"), instruction, QUESTION]],
                "late": [
                    [QUESTION, instruction],
                    [said("system", "probe opening"), QUESTION, reply(TEXT), instruction, more],
                ],
            }
            for place, conversations in places.items():
                trials = [(c, self._try(template, *c, tools=t)) for c in conversations for t in (RESULT in c, True)]
                if all(message.text in text for messages, text in trials for message in messages):
                    shown.add((role, place))
                    moves |= place == "late" and trials[-1][1].find(rule) < trials[-1][1].find(TEXT.text)
        twice = self._try(template, QUESTION, more, tools=False)
        alternates = QUESTION.text not in twice or more.text not in twice
        return replace(self, instructions=frozenset(shown), moves_instructions=moves, alternates=alternates)


_CLOCK = {"strftime_now": clock_at(0)}


def _as_object(arguments: str) -> Any:
    """Arguments that are no JSON object, as a harness may echo from another server, are kept under one key."""
    try:
        value = json.loads(arguments or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate is not text.
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
