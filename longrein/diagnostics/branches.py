"""Why an episode's token tree branches where it does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryNode
from longrein.tokenizer_alignment.vocabulary import shared_length
from longrein.trajectories.tree import TokenTree
from longrein.types.messages import Message
from longrein.types.turns import Turn

_SHOWN_CHARACTERS = 60
_DECODED_TOKENS = 400
_LEAD_TOKENS = 8
"""How far before a branch decoding begins, so that the word in which the texts part is whole."""
_LAST_WORD_OR_TAG = re.compile(r"[<|\w]*\Z")


@dataclass(frozen=True, kw_only=True)
class BranchPoint:
    """A turn whose prompt leaves the tokens of an earlier turn part of the way through."""

    episode: str
    turn: int
    from_turn: int
    shared_tokens: int
    cause: str
    was: str
    """The earlier turn's text, from the first difference on."""
    now: str
    """This turn's prompt, from the first difference on."""


def branches_of(
    model: ChatModel, tree: TokenTree, history: History, policy: str | None = None
) -> Iterator[BranchPoint]:
    """Find each turn after the first whose prompt does not hold all of an earlier turn, and say why."""
    nodes: dict[int, HistoryNode] = {}
    previous: Turn | None = None
    for turn in tree.turns_of(policy):
        if turn.hosted:
            continue
        if not turn.request.raw:
            nodes[turn.number] = history.find(tree.conversation(turn))
            history.record(nodes[turn.number], turn)
        earlier = previous if turn.parent is None else tree.turns[turn.parent]
        previous = turn
        if earlier is None or turn.shared == earlier.length:
            continue

        cause = "the prompt changed"
        if turn.number in nodes and earlier.number in nodes:
            cause = _cause(earlier, nodes[earlier.number], nodes[turn.number])
        was, now = _differing_texts(model, tree, earlier, turn)
        yield BranchPoint(
            episode=turn.episode,
            turn=turn.number,
            from_turn=earlier.number,
            shared_tokens=turn.shared,
            cause=cause,
            was=was,
            now=now,
        )


def _differing_texts(model: ChatModel, tree: TokenTree, earlier: Turn, turn: Turn) -> tuple[str, str]:
    """Return a little of each turn's text, from the start of the word or tag in which they first differ."""
    start = max(0, turn.shared - _LEAD_TOKENS)
    window = slice(start, start + _DECODED_TOKENS)
    was = model.vocabulary.decode(tree.ids(earlier)[window])
    now = model.vocabulary.decode(tree.prompt(turn)[window])
    shared_text = was[: shared_length(was, now)]
    word_start = len(_LAST_WORD_OR_TAG.sub("", shared_text))
    shown = slice(word_start, word_start + _SHOWN_CHARACTERS)
    return was[shown], now[shown]


def _cause(earlier: Turn, earlier_node: HistoryNode, node: HistoryNode) -> str:
    """Say how a request differs from the earlier turn's request and reply."""
    if node is earlier_node:
        return "the same request was sent again"
    old = earlier_node.since()
    new = node.since()
    changed = _first_changed_message(old, new)
    if changed is not None and changed <= 1 and node.before_first_reply is None:
        return "a new conversation began: a sub-agent, a side call or a compaction"
    if node.template_args != earlier_node.template_args:
        return "the tools or the template's settings changed"
    if changed is not None:
        if old[changed].message.role == new[changed].message.role == "assistant":
            return _describe_edit(old[changed].message, new[changed].message)
        return f"the harness changed an earlier {old[changed].message.role} message"

    # The earlier request is intact, so the difference is in its reply.
    reply_index = len(old)
    if len(new) <= reply_index or new[reply_index].message.role != "assistant":
        return "the harness left a reply out"
    if earlier.trimmed:
        return "the reply was cut at a stop string, or after its first call"
    if new[reply_index].sampled_turn is None:
        return _describe_edit(earlier.reply, new[reply_index].message)
    return "the template writes earlier turns differently, such as without their reasoning"


def _first_changed_message(old: list[HistoryNode], new: list[HistoryNode]) -> int | None:
    for index, (old_node, new_node) in enumerate(zip(old, new, strict=False)):
        if old_node.message != new_node.message:
            return index
    return None


def _describe_edit(old: Message, new: Message) -> str:
    if old.reasoning.strip() and not new.reasoning.strip():
        return "the harness dropped reasoning"
    if old.text.strip() != new.text.strip():
        return "the harness edited a reply"
    return "the harness edited a tool call"
