"""From a request to prompt ids: extend where the history continues, branch where it does not."""

from contextlib import suppress
from typing import Any

import numpy as np

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode, HistoryNode
from longrein.tokenizer_alignment.incremental import Change, canary, window_change, window_is_exact
from longrein.tokenizer_alignment.lengths import TooLong, check_text, size_of
from longrein.tokenizer_alignment.prompts import Prompt, append_text, branch
from longrein.tokenizer_alignment.sentinels import TEXT, TRACER, end_of_turn, is_blank, keeps_every_part, traced
from longrein.tokenizer_alignment.template import Chat
from longrein.tokenizer_alignment.template_traits import INSTRUCTING
from longrein.tokenizer_alignment.vocabulary import unescape
from longrein.types.errors import RequestError
from longrein.types.messages import TemplateArgs
from longrein.types.turns import Turn

QUICK_MESSAGES = 16
QUICK_CHARACTERS = 32_000
"""Rendering more messages than that, or tokenizing more characters, would hold up an event loop."""


class NotQuick(Exception):
    """The prompt takes long enough to be built in a thread."""


class Aligner:
    """Builds the prompts of one episode. A prompt depends only on the request and on the recorded turns."""

    def __init__(self, model: ChatModel, mode: HistoryMode, opened: float) -> None:
        self.history = History(mode)
        self._model = model
        self._opened = opened
        self._variables: dict[TemplateArgs, dict[str, Any]] = {}

    def prompt(self, node: HistoryNode, *, quick: bool = False, max_tokens: int = 2**31) -> Prompt:
        """Builds on the prompt of the last own turn, and first builds that one if an edit has changed it."""
        pending, base = [node], None
        while base is None and pending[-1].prompt is None:
            earlier = _last_call_before(pending[-1])
            if earlier is None or earlier.prompt is not None:
                base = earlier
                break
            pending.append(earlier)
        if quick and len(pending) > 2:
            raise NotQuick
        variables = self.variables(node.template_args)
        with suppress(TooLong):  # The request itself may still fit, if the template drops text from it.
            for step in reversed(pending[1:]):
                with suppress(RequestError):
                    step.prompt = step.prompt or self._build(variables, base, step, quick, max_tokens)
                    base = step
        node.prompt = node.prompt or self._build(variables, base, node, quick, max_tokens)
        return node.prompt

    def _build(
        self, variables: dict[str, Any], base: HistoryNode | None, node: HistoryNode, quick: bool, max_tokens: int
    ) -> Prompt:
        return _Step(self._model, variables, base, node, quick, max_tokens).build(self.history.mode)

    def release(self, node: HistoryNode | None) -> None:
        """Lets go of a request that was refused or only counted, so that an agent cannot fill memory with those."""
        if node is not None and self.history.release(node):
            self._variables.pop(node.template_args, None)

    def variables(self, template_args: TemplateArgs) -> dict[str, Any]:
        if template_args not in self._variables:
            self._variables[template_args] = self._model.variables(template_args, self._opened)
        return self._variables[template_args]


class _Step:
    """The making of one prompt, from that of an earlier call (`base`) and the messages since."""

    def __init__(
        self,
        model: ChatModel,
        variables: dict[str, Any],
        base: HistoryNode | None,
        node: HistoryNode,
        quick: bool,
        max_tokens: int,
    ) -> None:
        self._model = model
        self._variables = variables
        self._base = base
        self._node = node
        self._quick = quick
        self._max_tokens = max_tokens
        self._earlier = base.prompt if base else None
        self._old = self._earlier.whole_text() if self._earlier else ""

    def build(self, mode: HistoryMode) -> Prompt:
        fresh = self._node.since(self._base)
        self._check_quick(len(fresh), sum(size_of(step.message) for step in fresh))
        new, own = self._chats(fresh), fresh[0].sampled_turn if self._earlier else None
        moved = self._model.traits.moves_instructions and any(chat["role"] in INSTRUCTING for chat in new)
        prompt = None
        if mode == "sampled" and self._earlier and not moved:
            prompt = self._restore(own, new) if own else self._carry_on(new)
        return prompt or self._as_sent(own, new)

    def _as_sent(self, own: Turn | None, new: list[Chat]) -> Prompt:
        """The template's own text, with the model's turn as it was sampled if the template has kept all of it."""
        if own is None or (own.reply.calls and not self._model.ends_calls):
            return self._branch(self._render(new))
        marked = traced(self._model, new[0])
        change = self._render([marked, *new[1:]])
        plain = Change(change.kept, TRACER.sub("", change.tail))
        # A tracer makes a blank message into one with text, and some templates skip blank ones.
        if is_blank(own.reply) and (unmarked := self._render(new)) != plain:
            return self._branch(unmarked)
        end = end_of_turn(self._model, change.tail, 0) if change.kept == len(self._old) else None
        if end is None or not keeps_every_part(marked, change.tail[:end]):
            return self._branch(plain)
        rendered = TRACER.sub("", change.tail[:end])
        # An unfinished turn may have left its reasoning open, which the template closes.
        unfinished = own.finish_reason != "end" or not (own.reply.calls or own.reply.text.strip())
        if unfinished and _squeezed(unescape(rendered)) != _squeezed(self._model.vocabulary.decode(own.body)):
            return self._branch(plain)
        return self._append(Prompt(self._earlier, rendered, own.body), change.tail[end:])

    def _restore(self, own: Turn, new: list[Chat]) -> Prompt | None:
        """The turn as it was sampled, whatever the template makes of it, and then what the template puts after it."""
        stand_in: Chat = {"role": "assistant", "content": "text"}
        if calls := new[0].get("tool_calls"):
            stand_in = {**stand_in, "content": None if self._model.traits.null_content else "", "tool_calls": calls}
        chats = [*self._context(), traced(self._model, stand_in)]
        text = self._model.render([*chats, *new[1:]], self._variables)
        if calls and not self._model.ends_calls:  # No token marks the end, so it is where a last turn would stop.
            alone = self._model.render(chats, self._variables, prompting=False)
            end = len(alone) if text.startswith(alone) else None
        else:
            end = end_of_turn(self._model, text, first.start()) if (first := TRACER.search(text)) else None
        if end is None:
            return None
        # The template may end the turn with another token than the model did. Then both stay.
        ender = self._model.end_of_turn_pattern.match(text, end)
        same_end = ender is not None and self._model.vocabulary.controls[ender[0]] == own.sampled[-1]
        ids = own.body if same_end or own.finish_reason != "end" else np.concatenate([own.body, own.sampled[-1:]])
        return self._append(Prompt(self._earlier, self._model.vocabulary.decode(ids), ids), text[end:])

    def _carry_on(self, new: list[Chat]) -> Prompt | None:
        """The earlier prompt up to the end of its last message, untouched, and then what the template puts after."""
        *context, last = self._context()
        context.append({**last, "content": (last["content"] or "").rstrip() + TEXT})
        before, after = (self._model.render(context + more, self._variables).partition(TEXT)[2] for more in ([], new))
        if not (before and after and self._old.endswith(before)):
            return None
        return self._branch(Change(len(self._old) - len(before), after))

    def _render(self, new: list[Chat]) -> Change:
        if (window := self._window()) and not any(chat["role"] in INSTRUCTING for chat in new):
            change = window_change(self._model, *window, new, self._variables, self._old)
            if change is not None:
                return change
        text = self._model.render(self._history() + new, self._variables)
        return Change(len(self._old), text[len(self._old) :]) if text.startswith(self._old) else Change(0, text)

    def _context(self) -> list[Chat]:
        window = self._window()
        return [*window[0], *canary(self._model), *window[1]] if window else self._history()

    def _window(self) -> tuple[list[Chat], list[Chat]] | None:
        """The opening and the latest exchange, if enough lies between them for a window to be the cheaper way."""
        base = self._base
        if (
            base is None
            or base.opening is None
            or base.exchange is None
            or base.exchange.depth - base.opening.depth < 6
        ):
            return None
        if not window_is_exact(self._model, base.template_args.template_kwargs):
            return None
        return self._chats(base.opening.since()), self._chats(base.since(base.exchange))

    def _history(self) -> list[Chat]:
        if self._base is None:
            return []
        self._check_quick(self._base.depth, 0)
        return self._chats(self._base.since())

    def _chats(self, nodes: list[HistoryNode]) -> list[Chat]:
        for node in nodes:
            node.chat = node.chat or self._model.chat(node.shown)
        return [node.chat for node in nodes if node.chat]

    def _append(self, previous: Prompt, text: str) -> Prompt:
        self._check_new_text(text)
        return append_text(self._model, previous, TRACER.sub("", text))

    def _branch(self, change: Change) -> Prompt:
        kept, text = branch(self._model, self._earlier, self._old[: change.kept] + change.tail)
        self._check_new_text(text)
        return append_text(self._model, kept, text)

    def _check_new_text(self, text: str) -> None:
        self._check_quick(0, len(text))
        check_text(self._model.vocabulary, text, self._max_tokens)

    def _check_quick(self, messages: int, characters: int) -> None:
        if self._quick and (messages > QUICK_MESSAGES or characters > QUICK_CHARACTERS):
            raise NotQuick


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _last_call_before(node: HistoryNode) -> HistoryNode | None:
    """The nearest shorter conversation that has a prompt, or that one of the model's own turns answers."""
    while (parent := node.parent) is not None and parent.depth:
        if node.sampled_turn is not None or parent.prompt is not None:
            return parent
        node = parent
    return None
