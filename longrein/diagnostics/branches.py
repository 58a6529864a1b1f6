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

_SHOWN = 60
_TOKENS = 400


@dataclass(frozen=True)
class Branch:
    episode: str
    turn: int
    from_turn: int
    shared_tokens: int
    cause: str
    was: str
    """The earlier turn's text from the first difference on."""
    now: str


def branches_of(model: ChatModel, tree: TokenTree, history: History, policy: str | None = None) -> Iterator[Branch]:
    """Each turn, after the first, whose prompt does not hold all of an earlier turn."""
    nodes: dict[int, HistoryNode] = {}
    previous: Turn | None = None
    for turn in (turn for turn in tree.turns_of(policy) if not turn.hosted):
        if not turn.request.raw:
            nodes[turn.number] = history.find(tree.conversation(turn))
            history.record(nodes[turn.number], turn)
        earlier, previous = previous if turn.parent is None else tree.turns[turn.parent], turn
        if earlier is None or turn.shared == earlier.length:
            continue
        start = max(0, turn.shared - 8)
        was, now = (
            model.vocabulary.decode(ids[start : start + _TOKENS]) for ids in (tree.ids(earlier), tree.prompt(turn))
        )
        same = len(re.sub(r"[<|\w]*\Z", "", was[: shared_length(was, now)]))  # From the start of that word or tag.
        cause = "the prompt changed"
        if {turn.number, earlier.number} <= nodes.keys():
            cause = _cause(nodes[earlier.number], earlier, nodes[turn.number])
        yield Branch(
            turn.episode, turn.number, earlier.number, turn.shared, cause, was[same:][:_SHOWN], now[same:][:_SHOWN]
        )


def _cause(before: HistoryNode, earlier: Turn, node: HistoryNode) -> str:
    if node is before:
        return "the same request was sent again"
    old, new = before.since(), node.since()
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a.message != b.message), None)
    if same is not None and same <= 1 and node.before_first_reply is None:
        return "a new conversation began: a sub-agent, a side call or a compaction"
    if node.template_args != before.template_args:
        return "the tools or the template's settings changed"
    if same is not None:
        if old[same].message.role == new[same].message.role == "assistant":
            return _edit(old[same].message, new[same].message)
        return f"the harness changed an earlier {old[same].message.role} message"
    if len(new) <= len(old) or new[len(old)].message.role != "assistant":
        return "the harness left a reply out"
    if earlier.trimmed:
        return "the reply was cut at a stop string, or after its first call"
    if new[len(old)].sampled_turn is None:
        return _edit(earlier.reply, new[len(old)].message)
    return "the template writes earlier turns differently, such as without their reasoning"


def _edit(old: Message, new: Message) -> str:
    if old.reasoning.strip() and not new.reasoning.strip():
        return "the harness dropped reasoning"
    return "the harness edited a reply" if old.text.strip() != new.text.strip() else "the harness edited a tool call"
