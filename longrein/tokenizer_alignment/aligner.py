"""From a request to prompt ids: extend where the history continues, branch where it does not."""

import re
from typing import Any

from longrein.core.errors import RequestError
from longrein.core.messages import Framing, Message
from longrein.core.turns import Turn
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode, Node
from longrein.tokenizer_alignment.prompts import Prompt, append_text, branch
from longrein.tokenizer_alignment.template import Chat
from longrein.tokenizer_alignment.vocabulary import LEAD

# Put at the ends of a reply's parts, these show whether the template kept each part, and where.
_REASONING, _TEXT, _CALL = LEAD + "\ufdd3", LEAD + "\ufdd4", LEAD + "\ufdd5"
_TRACER = re.compile(f"{LEAD}[\ufdd3-\ufdd5]")


class Aligner:
    """Builds the prompts of one episode. A prompt depends only on the request and on the recorded turns."""

    def __init__(self, model: ChatModel, mode: HistoryMode, opened: float) -> None:
        self.history = History(mode)
        self._model = model
        self._opened = opened
        self._variables: dict[Framing, dict[str, Any]] = {}

    def prompt(self, node: Node) -> Prompt:
        """Builds on the prompt of the last own turn, and first builds that one if an edit has changed it."""
        todo, base = [node], None
        while base is None and todo[-1].prompt is None:
            earlier = _last_call_before(todo[-1])
            if earlier is None or earlier.prompt is not None:
                base = earlier
                break
            todo.append(earlier)
        for step in reversed(todo):
            try:
                step.prompt = step.prompt or self._build(base, step)
            except RequestError:
                if step is node:
                    raise
            else:
                base = step
        assert node.prompt is not None
        return node.prompt

    def _build(self, base: Node | None, node: Node) -> Prompt:
        earlier = base.prompt if base else None
        fresh = node.since(base)
        own = fresh[0].own if base else None
        chats = [self._chat(step) for step in fresh]
        if own is not None:
            chats[0] = _traced(chats[0])
        kept = [self._chat(step) for step in base.since()] if base else []
        traced = self._model.template.render(kept + chats, self._variables_of(node.framing))
        text = _TRACER.sub("", traced) if own else traced
        if own is not None and earlier is not None and (span := self._span_of(own, earlier, traced)):
            start, end = span
            return append_text(self._model, Prompt(earlier, text[start:end], own.body), text[end:])
        return branch(self._model, earlier, text)

    def _span_of(self, own: Turn, earlier: Prompt, traced: str) -> tuple[int, int] | None:
        """Where the rendered text has a reply that its sampled form can replace, in offsets without tracers."""
        first: dict[str, int] = {}
        for count, match in enumerate(_TRACER.finditer(traced)):
            first.setdefault(match[0], match.start() - 2 * count)
        text, before = _TRACER.sub("", traced), earlier.whole_text()
        start = len(before) if text.startswith(before) else None
        if self.history.mode == "sent" and (start is None or first.keys() != _tracers(own.reply)):
            return None  # The template has changed what came before, or dropped a part of the reply.
        last_part = max(first.values(), default=start)
        ender = None if last_part is None else self._model.ender_pattern.search(text, last_part)
        if ender is None:
            return None
        return ender.start() if start is None else start, ender.start()

    def _chat(self, node: Node) -> Chat:
        node.chat = node.chat or self._model.chat(node.shown)
        return node.chat

    def _variables_of(self, framing: Framing) -> dict[str, Any]:
        if framing not in self._variables:
            self._variables[framing] = self._model.variables(framing, self._opened)
        return self._variables[framing]


def _last_call_before(node: Node) -> Node | None:
    """The nearest shorter conversation that has a prompt, or that one of the model's own turns answers."""
    while (parent := node.parent) is not None and parent.depth:
        if node.own is not None or parent.prompt is not None:
            return parent
        node = parent
    return None


def _tracers(reply: Message) -> set[str]:
    parts = {_REASONING: reply.reasoning.strip(), _TEXT: reply.text.strip(), _CALL: reply.calls}
    return {tracer for tracer, part in parts.items() if part}


def _traced(chat: Chat) -> Chat:
    def mark(text: str, tracer: str) -> str:
        body = text.rstrip()
        return body + tracer + text[len(body) :] if body else text

    traced = dict(chat)
    for key, tracer in (("reasoning_content", _REASONING), ("thinking", _REASONING), ("content", _TEXT)):
        if key in chat:
            traced[key] = mark(chat[key], tracer)
    if calls := chat.get("tool_calls"):
        function = {**calls[-1]["function"], "name": calls[-1]["function"]["name"] + _CALL}
        traced["tool_calls"] = [*calls[:-1], {**calls[-1], "function": function}]
    return traced
