"""The messages of an episode as a trie, and which of them echo the model's own turns."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from longrein.tokenizer_alignment.prompts import Prompt
from longrein.tokenizer_alignment.template import Chat
from longrein.types.messages import Conversation, Message, TemplateArgs, ToolCall
from longrein.types.turns import RecordedRequest, Turn

HistoryMode = Literal["sent", "sampled"]


@dataclass(eq=False, slots=True)
class HistoryNode:
    """The conversation that ends with one message. A root has no message, and stands for a framing."""

    template_args: TemplateArgs
    parent: "HistoryNode | None" = None
    message: Message = field(default=Message("system"))
    depth: int = 0
    sampled_turn: Turn | None = None
    """The turn whose reply this message echoes."""
    call_ids: dict[str, str] = field(default_factory=dict)
    """The model's own id for each call of the last assistant message, under the id that the harness gave it."""
    children: dict[Message, "HistoryNode"] = field(default_factory=dict)
    first_turn: int | None = None
    """The first stored turn whose request passes through here."""
    opening: "HistoryNode | None" = None
    """The conversation before its first assistant message, if it has one."""
    exchange: "HistoryNode | None" = None
    """The conversation before its last assistant message."""
    chat: Chat | None = None
    prompt: Prompt | None = None
    holders: int = 0
    """The requests that end here, less those that were released."""

    @property
    def shown(self) -> Message:
        """What the template gets: the model's own reply and call ids in place of the harness's echo of them."""
        if self.sampled_turn is not None:
            parts = (
                replace(p, id=p.sampled_id or p.id) if isinstance(p, ToolCall) else p
                for p in self.sampled_turn.reply.parts
            )
            return replace(self.sampled_turn.reply, parts=tuple(parts))
        if self.message.call_id in self.call_ids:
            return replace(self.message, call_id=self.call_ids[self.message.call_id])
        return self.message

    def since(self, ancestor: "HistoryNode | None" = None) -> list["HistoryNode"]:
        """The nodes after an ancestor, or after the root, down to this one."""
        nodes, node = [], self
        while node is not ancestor and node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class History:
    def __init__(self, mode: HistoryMode) -> None:
        self.mode = mode
        self._roots: dict[TemplateArgs, HistoryNode] = {}
        self._answers: dict[Message, list[tuple[HistoryNode, Turn]]] = defaultdict(list)
        """Turns under the last message of their request, so that they are found when earlier ones change."""
        self._by_call_id: dict[str, Turn] = {}

    def find(self, conversation: Conversation) -> HistoryNode:
        node = self._roots.setdefault(conversation.template_args, HistoryNode(conversation.template_args))
        for message in conversation.messages:
            node = node.children.get(message) or self._add(node, message)
        return node

    def hold(self, conversation: Conversation) -> HistoryNode:
        node = self.find(conversation)
        node.holders += 1
        return node

    def release(self, node: HistoryNode) -> bool:
        """Removes the last messages of a conversation, as far as nothing uses them. Says if its framing went too."""
        node.holders -= 1
        while not node.children and node.first_turn is None and not node.holders:
            if node.parent is None:
                return self._roots.pop(node.template_args, None) is not None
            node.parent.children.pop(node.message, None)
            node = node.parent
        return False

    def continued_by(self, conversation: Conversation) -> int:
        """How well a request continues this episode: 0 if its last assistant message is not one of our turns."""
        node, score = self._roots.get(conversation.template_args), 0
        for message in conversation.messages:
            if message.role == "assistant":
                if node is None or self._recognise(node, message, "sampled") is None:
                    score = 0 if node is None or message not in node.children else score
                else:
                    # A turn that nothing has continued yet is the better match of two identical conversations.
                    score = 2 * node.depth + (not node.children)
            if node is None:
                break
            node = node.children.get(message)
        return score

    def request_at(self, node: HistoryNode) -> RecordedRequest:
        """The conversation, as a change to the stored request that shares the most with it."""
        base = node
        while base.first_turn is None and base.parent is not None:
            base = base.parent
        messages = tuple(step.message for step in node.since(base))
        return RecordedRequest(
            messages, base.first_turn, base.depth, node.template_args if base.first_turn is None else None
        )

    def record(self, node: HistoryNode, turn: Turn) -> None:
        self._answers[node.message].append((node, turn))
        self._by_call_id.update((call.id, turn) for call in turn.reply.calls)
        step: HistoryNode | None = node
        while step is not None and step.first_turn is None:
            step.first_turn, step = turn.number, step.parent

    def _add(self, parent: HistoryNode, message: Message) -> HistoryNode:
        node = HistoryNode(parent.template_args, parent, message, parent.depth + 1, call_ids=parent.call_ids)
        node.opening, node.exchange = parent.opening, parent.exchange
        if message.role == "assistant":
            node.opening, node.exchange = parent.opening or parent, parent
            node.sampled_turn = self._recognise(parent, message, self.mode)
            own_calls = node.shown.calls if node.sampled_turn else []
            node.call_ids = {sent.id: own.id for sent, own in zip(message.calls, own_calls, strict=False)}
        parent.children[message] = node
        return node

    def _recognise(self, asked: HistoryNode, message: Message, mode: HistoryMode) -> Turn | None:
        answers = self._answers.get(asked.message, [])
        candidates = [self._by_call_id[call.id] for call in message.calls if call.id in self._by_call_id]
        if mode == "sampled" and candidates:
            return candidates[0]
        candidates += [turn for _, turn in sorted(answers, key=lambda a: (a[0] is not asked, -a[1].number))]
        return next((turn for turn in candidates if _echoes(message, turn, mode)), None)


def _echoes(message: Message, turn: Turn, mode: HistoryMode) -> bool:
    reply = turn.reply
    if mode == "sampled" and reply.calls and all(call.id in message.text for call in reply.calls):
        return True  # Some harnesses print the calls into the text.
    if message.text.strip() != reply.text.strip():
        return False
    if mode == "sampled":
        return bool(reply.text.strip()) or _calls(message) == _calls(reply)
    if turn.trimmed:
        return False  # Its tokens hold more than the harness sent.
    return message.reasoning.strip() == reply.reasoning.strip() and _calls(message) == _calls(reply)


def _calls(message: Message) -> list[tuple[str, Any]]:
    """The calls, with no trace of their ids or of how their JSON was spelled."""
    return [(call.name, _canonical(call.arguments)) for call in message.calls]


def _canonical(arguments: str) -> str:
    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() else value  # JavaScript harnesses write 2.0 as 2.

    try:
        return json.dumps(json.loads(arguments, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
