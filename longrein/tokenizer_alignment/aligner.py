"""From a request to prompt ids: extend where the history continues, branch where it does not."""

from contextlib import suppress

import numpy as np

from longrein.tokenizer_alignment import sentinels
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode, HistoryNode
from longrein.tokenizer_alignment.incremental import TextChange, change_through_window, window, window_is_exact
from longrein.tokenizer_alignment.lengths import PromptTooLong, character_count, check_text
from longrein.tokenizer_alignment.prompts import PromptPiece, append_text, reusable_prefix
from longrein.tokenizer_alignment.sentinels import TEXT_SENTINEL, with_sentinels, without_sentinels
from longrein.tokenizer_alignment.template import TemplateMessage, TemplateVariables
from longrein.tokenizer_alignment.template_traits import INSTRUCTION_ROLES
from longrein.tokenizer_alignment.vocabulary import unescape
from longrein.types.errors import RequestError
from longrein.types.messages import Message, TemplateArgs
from longrein.types.turns import Turn

QUICK_MESSAGES = 16
QUICK_CHARACTERS = 32_000
"""Rendering more messages than that, or tokenizing more characters, would hold up an event loop."""
_FEWEST_SKIPPED_MESSAGES = 6
"""A window is rendered twice, so it is the cheaper way only if it leaves out this many messages."""


class NeedsThread(Exception):
    """The prompt takes too long to be built on an event loop."""


class Aligner:
    """The builder of one policy's prompts in one episode.

    A prompt depends only on the request and on the recorded turns. It is built from the prompt of the model's last
    turn: that turn keeps the ids that were sampled, and only the text after it is tokenized.
    """

    def __init__(self, model: ChatModel, history: History, opened: float) -> None:
        """`opened` is when the episode began, which is the date that its template sees."""
        self.history = history
        self._model = model
        self._opened = opened
        self._variables: dict[TemplateArgs, TemplateVariables] = {}

    def prompt(self, node: HistoryNode, *, quick: bool = False, max_tokens: int = 2**31) -> PromptPiece:
        """Build the prompt for a conversation, and first those of its earlier turns if an edit has changed them.

        Raises:
            NeedsThread: If `quick` is set, and the work is too much for an event loop.
            PromptTooLong: If the prompt is far over `max_tokens`.
        """
        if node.prompt is not None:
            return node.prompt
        base, unbuilt = _earlier_requests(node)
        if quick and len(unbuilt) > 1:
            raise NeedsThread
        variables = self.variables(node.template_args)

        def build(request: HistoryNode, base: HistoryNode | None) -> PromptPiece:
            builder = _PromptBuilder(self._model, variables, base, quick=quick, max_tokens=max_tokens)
            return builder.build(request, self.history.mode)

        with suppress(PromptTooLong):  # The request itself may still fit, if the template drops text from it.
            for earlier in unbuilt:
                with suppress(RequestError):
                    earlier.prompt = earlier.prompt or build(earlier, base)
                    base = earlier
        node.prompt = node.prompt or build(node, base)  # Another thread may have built it meanwhile.
        return node.prompt

    def release(self, node: HistoryNode | None) -> None:
        """Let go of a request that was refused or only counted, so that an agent cannot fill memory with those."""
        if node is not None and self.history.release(node):
            self._variables.pop(node.template_args, None)

    def variables(self, template_args: TemplateArgs) -> TemplateVariables:
        """Return what the template gets besides the messages, in this episode."""
        if template_args not in self._variables:
            self._variables[template_args] = self._model.variables(template_args, self._opened)
        return self._variables[template_args]


class _PromptBuilder:
    """The making of one prompt, from that of an earlier request (`base`) and the messages since."""

    def __init__(
        self, model: ChatModel, variables: TemplateVariables, base: HistoryNode | None, *, quick: bool, max_tokens: int
    ) -> None:
        self._model = model
        self._variables = variables
        self._base = base
        self._quick = quick
        self._max_tokens = max_tokens
        self._old_prompt = base.prompt if base else None
        self._old_text = self._old_prompt.whole_text() if self._old_prompt else ""

    def build(self, request: HistoryNode, mode: HistoryMode) -> PromptPiece:
        new_nodes = request.since(self._base)
        characters = sum(character_count(node.message) for node in new_nodes)
        self._check_quick(messages=len(new_nodes), characters=characters)
        new_messages = self._template_messages(new_nodes)
        turn = new_nodes[0].sampled_turn if self._old_prompt else None
        rewrites_top = self._model.traits.moves_instructions and _has_instruction(new_messages)
        prompt = None
        if mode == "sampled" and self._old_prompt and not rewrites_top:
            prompt = self._with_turn_restored(turn, new_messages) if turn else self._with_history_kept(new_messages)
        return prompt or self._as_sent(turn, new_messages)

    def _as_sent(self, turn: Turn | None, new_messages: list[TemplateMessage]) -> PromptPiece:
        """Use the template's own text, with the model's turn as it was sampled if the template has kept all of it."""
        if turn is None or (turn.reply.calls and not self._model.ends_calls):
            return self._branch(self._render(new_messages))
        marked_reply = with_sentinels(self._model, new_messages[0])
        marked = self._render([marked_reply, *new_messages[1:]])
        plain = TextChange(kept=marked.kept, tail=without_sentinels(marked.tail))
        if _is_blank(turn.reply):  # A sentinel gives it text, and some templates skip blank messages.
            unmarked = self._render(new_messages)
            if unmarked != plain:
                return self._branch(unmarked)
        if marked.kept != len(self._old_text):
            return self._branch(plain)
        end = sentinels.end_of_turn(self._model, marked.tail, 0)
        if end is None or not sentinels.keeps_every_part(marked_reply, marked.tail[:end]):
            return self._branch(plain)
        rendered_turn = without_sentinels(marked.tail[:end])
        # An unfinished turn may have left its reasoning open, which the template closes.
        if _is_unfinished(turn) and not self._decodes_alike(turn, rendered_turn):
            return self._branch(plain)
        with_turn = PromptPiece(previous=self._old_prompt, text=rendered_turn, ids=turn.body)
        return self._append(with_turn, marked.tail[end:])

    def _with_turn_restored(self, turn: Turn, new_messages: list[TemplateMessage]) -> PromptPiece | None:
        """Use the turn as it was sampled, whatever the template makes of it, and then what the template puts after."""
        model = self._model
        calls = new_messages[0].get("tool_calls")
        stand_in: TemplateMessage = {"role": "assistant", "content": "text"}
        if calls:
            stand_in |= {"content": None if model.traits.null_content else "", "tool_calls": calls}
        up_to_turn = [*self._context(), with_sentinels(model, stand_in)]
        text = model.render([*up_to_turn, *new_messages[1:]], self._variables)
        if calls and not model.ends_calls:  # No token marks the end, so it is where a last turn would stop.
            as_last_turn = model.render(up_to_turn, self._variables, add_generation_prompt=False)
            end = len(as_last_turn) if text.startswith(as_last_turn) else None
        else:
            first_sentinel = sentinels.SENTINEL.search(text)
            end = sentinels.end_of_turn(model, text, first_sentinel.start()) if first_sentinel else None
        if end is None:
            return None
        # The template may end the turn with another token than the model did. Then both stay.
        template_end = model.end_of_turn_pattern.match(text, end)
        ends_alike = template_end is not None and model.vocabulary.controls[template_end[0]] == turn.sampled[-1]
        ids = turn.body
        if turn.finish_reason == "end" and not ends_alike:
            ids = np.concatenate([ids, turn.sampled[-1:]])
        with_turn = PromptPiece(previous=self._old_prompt, text=model.vocabulary.decode(ids), ids=ids)
        return self._append(with_turn, text[end:])

    def _with_history_kept(self, new_messages: list[TemplateMessage]) -> PromptPiece | None:
        """Use the earlier prompt up to the end of its last message, untouched, and then what the template puts next."""
        *context, last = self._context()
        context.append({**last, "content": (last["content"] or "").rstrip() + TEXT_SENTINEL})
        old_ending = self._model.render(context, self._variables).partition(TEXT_SENTINEL)[2]
        new_ending = self._model.render(context + new_messages, self._variables).partition(TEXT_SENTINEL)[2]
        if not (old_ending and new_ending and self._old_text.endswith(old_ending)):
            return None
        return self._branch(TextChange(kept=len(self._old_text) - len(old_ending), tail=new_ending))

    def _decodes_alike(self, turn: Turn, rendered_turn: str) -> bool:
        """Check that a turn's ids and the template's text for it differ in white space alone."""
        return _without_spaces(unescape(rendered_turn)) == _without_spaces(self._model.vocabulary.decode(turn.body))

    def _render(self, new_messages: list[TemplateMessage]) -> TextChange:
        """Find how the new messages change the earlier prompt's text, through a window where that can tell."""
        window_messages = self._window()
        if window_messages and not _has_instruction(new_messages):
            change = change_through_window(self._model, window_messages, new_messages, self._variables, self._old_text)
            if change is not None:
                return change
        text = self._model.render(self._whole_history() + new_messages, self._variables)
        kept = len(self._old_text) if text.startswith(self._old_text) else 0
        return TextChange(kept=kept, tail=text[kept:])

    def _context(self) -> list[TemplateMessage]:
        return self._window() or self._whole_history()

    def _window(self) -> list[TemplateMessage] | None:
        base = self._base
        if base is None or base.before_first_reply is None or base.before_last_reply is None:
            return None
        if base.before_last_reply.depth - base.before_first_reply.depth < _FEWEST_SKIPPED_MESSAGES:
            return None
        if not window_is_exact(self._model, base.template_args.template_kwargs):
            return None
        opening = self._template_messages(base.before_first_reply.since())
        latest = self._template_messages(base.since(base.before_last_reply))
        return window(self._model, opening, latest)

    def _whole_history(self) -> list[TemplateMessage]:
        if self._base is None:
            return []
        self._check_quick(messages=self._base.depth)
        return self._template_messages(self._base.since())

    def _template_messages(self, nodes: list[HistoryNode]) -> list[TemplateMessage]:
        messages = []
        for node in nodes:
            if node.template_message is None:
                node.template_message = self._model.to_template_message(node.shown)
            messages.append(node.template_message)
        return messages

    def _append(self, previous: PromptPiece, text: str) -> PromptPiece:
        self._check_new_text(text)
        return append_text(self._model, previous, without_sentinels(text))

    def _branch(self, change: TextChange) -> PromptPiece:
        """Keep the earlier prompt's pieces as far as the text is unchanged, and tokenize the rest."""
        kept, rest = reusable_prefix(self._model, self._old_prompt, change.applied_to(self._old_text))
        self._check_new_text(rest)
        return append_text(self._model, kept, rest)

    def _check_new_text(self, text: str) -> None:
        self._check_quick(characters=len(text))
        check_text(self._model.vocabulary, text, self._max_tokens)

    def _check_quick(self, *, messages: int = 0, characters: int = 0) -> None:
        if self._quick and (messages > QUICK_MESSAGES or characters > QUICK_CHARACTERS):
            raise NeedsThread


def _earlier_requests(node: HistoryNode) -> tuple[HistoryNode | None, list[HistoryNode]]:
    """Return the nearest earlier request that has a prompt, and those after it that have none, oldest first."""
    unbuilt = []
    earlier = _request_before(node)
    while earlier is not None and earlier.prompt is None:
        unbuilt.append(earlier)
        earlier = _request_before(earlier)
    return earlier, unbuilt[::-1]


def _request_before(node: HistoryNode) -> HistoryNode | None:
    """Find the nearest shorter conversation that has a prompt, or that one of the model's own turns answers."""
    while node.parent is not None and node.parent.depth > 0:
        if node.sampled_turn is not None or node.parent.prompt is not None:
            return node.parent
        node = node.parent
    return None


def _has_instruction(messages: list[TemplateMessage]) -> bool:
    return any(message["role"] in INSTRUCTION_ROLES for message in messages)


def _is_blank(reply: Message) -> bool:
    return not (reply.calls or reply.text.strip() or reply.reasoning.strip())


def _is_unfinished(turn: Turn) -> bool:
    return turn.finish_reason != "end" or not (turn.reply.calls or turn.reply.text.strip())


def _without_spaces(text: str) -> str:
    return "".join(text.split())
