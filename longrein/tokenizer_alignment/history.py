"""The messages of an episode as a trie, and which of them echo the model's own turns."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from longrein.tokenizer_alignment.prompts import PromptPiece
from longrein.tokenizer_alignment.template import TemplateMessage
from longrein.types.messages import Conversation, Message, TemplateArgs, ToolCall
from longrein.types.turns import RecordedRequest, Turn

HistoryMode = Literal["sent", "sampled"]
"""Whether the model sees its earlier turns as the harness sent them back, or always as it sampled them."""


@dataclass(eq=False, slots=True, kw_only=True)
class HistoryNode:
    """The conversation that ends with one message. A root has no message, and stands for the template's arguments."""

    template_args: TemplateArgs
    parent: "HistoryNode | None" = None
    message: Message = field(default=Message("system"))
    depth: int = 0
    children: dict[Message, "HistoryNode"] = field(default_factory=dict)
    sampled_turn: Turn | None = None
    """The turn whose reply this message echoes."""
    call_ids: dict[str, str] = field(default_factory=dict)
    """The model's own id for each call of the last assistant message, under the id that the harness gave it."""
    first_turn: int | None = None
    """The number of the first stored turn whose request passes through here."""
    before_first_reply: "HistoryNode | None" = None
    """The conversation before its first assistant message, if it has one."""
    before_last_reply: "HistoryNode | None" = None
    """The conversation before its last assistant message, if it has one."""
    template_message: TemplateMessage | None = None
    """The message in the template's form, once an `Aligner` has needed it."""
    prompt: PromptPiece | None = None
    """The prompt for this conversation, once an `Aligner` has built it."""
    holders: int = 0
    """The number of requests that end here, less those that were released."""

    @property
    def shown(self) -> Message:
        """The message that the template gets: the model's own reply and call ids in place of the harness's echo."""
        if self.sampled_turn is not None:
            return _with_sampled_call_ids(self.sampled_turn.reply)
        if self.message.call_id in self.call_ids:
            return replace(self.message, call_id=self.call_ids[self.message.call_id])
        return self.message

    def since(self, ancestor: "HistoryNode | None" = None) -> list["HistoryNode"]:
        """List the nodes after an ancestor, or after the root, down to this one."""
        nodes = []
        node = self
        while node is not ancestor and node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class History:
    """The conversations that one policy was sent in one episode, and the turns that answered them.

    Requests that share their first messages share nodes. When an assistant message is added, it is matched against
    the recorded turns. If it echoes one, the prompt can keep that turn's sampled ids.
    """

    def __init__(self, mode: HistoryMode) -> None:
        self.mode = mode
        self._roots: dict[TemplateArgs, HistoryNode] = {}
        self._turns_after: dict[Message, list[tuple[HistoryNode, Turn]]] = defaultdict(list)
        """Turns under the last message of their request, so that they are found when earlier messages change."""
        self._turn_of_call: dict[str, Turn] = {}

    def find(self, conversation: Conversation) -> HistoryNode:
        """Return the node of a conversation, and add the messages that the trie lacks."""
        node = self._roots.get(conversation.template_args)
        if node is None:
            node = HistoryNode(template_args=conversation.template_args)
            self._roots[conversation.template_args] = node
        for message in conversation.messages:
            node = node.children.get(message) or self._add(node, message)
        return node

    def hold(self, conversation: Conversation) -> HistoryNode:
        """Find the node of a request, and keep it from being removed until `release`."""
        node = self.find(conversation)
        node.holders += 1
        return node

    def release(self, node: HistoryNode) -> bool:
        """Remove the last messages of a request, as far as nothing uses them. Return whether its root went too."""
        node.holders -= 1
        while not node.children and node.first_turn is None and not node.holders:
            if node.parent is None:
                return self._roots.pop(node.template_args, None) is not None
            node.parent.children.pop(node.message, None)
            node = node.parent
        return False

    def continuation_score(self, conversation: Conversation) -> int:
        """Score how well a request continues this history: 0 if its last assistant message is none of its turns."""
        node = self._roots.get(conversation.template_args)
        score = 0
        for message in conversation.messages:
            if node is None:
                return 0 if message.role == "assistant" else score
            if message.role == "assistant":
                if self._echoed_turn(node, message, "sampled") is not None:
                    # A turn that nothing has continued yet is the better match of two identical conversations.
                    score = 2 * node.depth + (0 if node.children else 1)
                elif message not in node.children:
                    score = 0
            node = node.children.get(message)
        return score

    def request_at(self, node: HistoryNode) -> RecordedRequest:
        """Express a conversation as a change to the stored request that shares the most with it."""
        base = node
        while base.first_turn is None and base.parent is not None:
            base = base.parent
        return RecordedRequest(
            messages=tuple(added.message for added in node.since(base)),
            base=base.first_turn,
            kept=base.depth,
            template_args=node.template_args if base.first_turn is None else None,
        )

    def record(self, node: HistoryNode, turn: Turn) -> None:
        """Note that a turn has answered the conversation at a node."""
        self._turns_after[node.message].append((node, turn))
        for call in turn.reply.calls:
            self._turn_of_call[call.id] = turn
        ancestor: HistoryNode | None = node
        while ancestor is not None and ancestor.first_turn is None:
            ancestor.first_turn = turn.number
            ancestor = ancestor.parent

    def _add(self, parent: HistoryNode, message: Message) -> HistoryNode:
        node = HistoryNode(
            template_args=parent.template_args,
            parent=parent,
            message=message,
            depth=parent.depth + 1,
            call_ids=parent.call_ids,
            before_first_reply=parent.before_first_reply,
            before_last_reply=parent.before_last_reply,
        )
        if message.role == "assistant":
            node.before_first_reply = parent.before_first_reply or parent
            node.before_last_reply = parent
            node.sampled_turn = self._echoed_turn(parent, message, self.mode)
            sampled_calls = node.shown.calls if node.sampled_turn else []
            node.call_ids = {sent.id: sampled.id for sent, sampled in zip(message.calls, sampled_calls, strict=False)}
        parent.children[message] = node
        return node

    def _echoed_turn(self, request: HistoryNode, message: Message, mode: HistoryMode) -> Turn | None:
        """Find the recorded turn that an assistant message echoes, where `request` is the conversation before it."""
        candidates = [self._turn_of_call[call.id] for call in message.calls if call.id in self._turn_of_call]
        if mode == "sampled" and candidates:
            return candidates[0]
        # Turns that answered this very conversation come first, and among those the latest.
        answers = self._turns_after.get(request.message, [])
        answers = sorted(answers, key=lambda answer: (answer[0] is not request, -answer[1].number))
        candidates += [turn for _, turn in answers]
        return next((turn for turn in candidates if _echoes(message, turn, mode)), None)


def _with_sampled_call_ids(reply: Message) -> Message:
    parts = list(reply.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ToolCall) and part.sampled_id:
            parts[index] = replace(part, id=part.sampled_id)
    return replace(reply, parts=tuple(parts))


def _echoes(message: Message, turn: Turn, mode: HistoryMode) -> bool:
    reply = turn.reply
    if mode == "sampled" and reply.calls and all(call.id in message.text for call in reply.calls):
        return True  # Some harnesses print the calls into the text.
    if message.text.strip() != reply.text.strip():
        return False
    if mode == "sampled":
        return bool(reply.text.strip()) or _same_calls(message, reply)
    if turn.trimmed:
        return False  # Its tokens hold more than the harness sent.
    return message.reasoning.strip() == reply.reasoning.strip() and _same_calls(message, reply)


def _same_calls(first: Message, second: Message) -> bool:
    """Compare two messages' calls, without regard to their ids or to how their JSON was written."""
    if len(first.calls) != len(second.calls):
        return False
    for one, other in zip(first.calls, second.calls, strict=True):
        if one.name != other.name:
            return False
        if one.arguments != other.arguments and _canonical(one.arguments) != _canonical(other.arguments):
            return False
    return True


def _canonical(arguments: str) -> str:
    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() else value  # JavaScript harnesses write 2.0 as 2.

    try:
        return json.dumps(json.loads(arguments, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
