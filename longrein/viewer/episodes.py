"""One episode, as its conversation and as its tokens."""

import codecs
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from longrein.diagnostics.branches import BranchPoint, branches_of
from longrein.models.files import ModelFiles
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryNode
from longrein.trajectories import listing
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.timeline import episode_spans
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import RequestError
from longrein.types.messages import Message, TemplateArgs, Text
from longrein.types.turns import Turn
from longrein.viewer.runs import frozen_policies


class _ReplyEntry(msgspec.Struct, frozen=True):
    """The place in a conversation where the reply of this turn stands."""

    turn: int


class _ToolsEntry(msgspec.Struct, frozen=True):
    """The tools that a request offered, as JSON."""

    tools: str


_ConversationEntry = Message | _ReplyEntry | _ToolsEntry


def conversation(run: RunFolder, episode_id: str) -> dict[str, Any]:
    """Describe an episode with its turns, branches and spans.

    Branches share most of their messages, so each message is listed once, and a branch names its own by their indices.
    """
    episode, tree = _read(run, episode_id)
    frozen = frozen_policies(run)
    requests = _requests(run, tree)
    entry_indices: dict[_ConversationEntry, int] = {}
    branches = []
    for turns in [*tree.branches(), *_hosted_branches(tree, requests)]:
        leaf = turns[-1]
        entries = _as_messages(requests[leaf], leaf) if leaf in requests else _as_text(run, tree, turns)
        indices = []
        for entry in entries:
            entry_indices.setdefault(entry, len(entry_indices))
            indices.append(entry_indices[entry])
        branches.append({"turns": [turn.number for turn in turns], "tokens": leaf.length, "messages": indices})
    return episode.summary() | {
        "turns": [_describe(episode, turn, frozen) for turn in tree.turns],
        "several_policies": len(run.policies().keys() | {turn.policy for turn in tree.turns}) > 1,
        "messages": list(entry_indices),
        "branches": branches,
        "forks": list(_forks(run, tree)) if len(branches) > 1 else [],
        "spans": episode_spans(episode, tree.turns),
    }


def tokens(run: RunFolder, episode_id: str, branch: int) -> dict[str, Any]:
    """Describe one branch token by token. A character that takes several tokens goes with the last of them."""
    episode, tree = _read(run, episode_id)
    frozen = frozen_policies(run)
    branches = tree.branches()
    if not 0 <= branch < len(branches):
        raise RequestError(f"There is no branch {branch}: the episode has {len(branches)}, counted from 0.", status=404)
    leaf = branches[branch][-1]
    ids = tree.ids(leaf).tolist()
    vocabulary = _model(run, leaf.policy).vocabulary
    token_bytes = {token: vocabulary.token_bytes(token) for token in set(ids)}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [decoder.decode(token_bytes[token]) for token in ids]
    texts[-1] += decoder.decode(b"", final=True)
    replies = [
        {
            "turn": turn.number,
            "start": turn.prompt_length,
            "free": turn.free_length,
            "logprobs": turn.logprobs.tolist(),
            "versions": turn.versions.tolist(),
            "rewards": episode.outcome.token_rewards.get(turn.number),
            "untrained": _why_untrained(episode, turn, frozen),
        }
        for turn in branches[branch]
    ]
    return {"ids": ids, "texts": texts, "replies": replies}


def _read(run: RunFolder, episode_id: str) -> tuple[EpisodeRecord, TokenTree]:
    """Read an episode by its id, or by the start of it that a list shows."""
    with Trajectories.in_folder(run.trajectories, briefly=True) as stored:
        ids = listing.ids_starting_with(stored, episode_id)
        if len(ids) > 1:
            raise RequestError(f"Several episodes' ids begin with {episode_id!r}. Give more of the id.", status=400)
        episode = stored.episode(ids[0]) if ids else None
        if episode is not None:
            return episode, stored.tree(episode.id)
    raise RequestError(f"This run has no episode {episode_id!r}. With keep_gb, the oldest are deleted.", status=404)


def _requests(run: RunFolder, tree: TokenTree) -> dict[Turn, HistoryNode]:
    """Find each chat turn's request in its policy's history, which knows the model's own replies in it."""
    mode = run.record().history
    histories: dict[str, History] = {}
    requests = {}
    for turn in tree.turns:
        if turn.request.raw:
            continue
        if turn.policy not in histories:
            # A hosted model's turns have no tokens that an echo must match, so they are recognized the looser way.
            histories[turn.policy] = History("sampled" if turn.hosted else mode)
        history = histories[turn.policy]
        requests[turn] = history.find(tree.conversation(turn))
        history.record(requests[turn], turn)
    return requests


def _hosted_branches(tree: TokenTree, requests: dict[Turn, HistoryNode]) -> list[list[Turn]]:
    """Part a hosted model's turns into branches. With no tokens to go by, a turn goes with the last that echoes it."""
    remaining = [turn for turn in tree.turns if turn.hosted]
    branches = []
    while remaining:
        leaf = remaining[-1]
        on_branch = {leaf, *(node.sampled_turn for node in requests[leaf].since())}
        branches.append([turn for turn in remaining if turn in on_branch])
        remaining = [turn for turn in remaining if turn not in on_branch]
    return branches[::-1]


def _as_messages(request: HistoryNode, turn: Turn) -> Iterator[_ConversationEntry]:
    """List a chat request and its reply."""
    if request.template_args.tools != TemplateArgs().tools:
        yield _ToolsEntry(tools=request.template_args.tools)
    for node in request.since():
        yield _ReplyEntry(turn=node.sampled_turn.number) if node.sampled_turn else node.message
    yield _ReplyEntry(turn=turn.number)


def _as_text(run: RunFolder, tree: TokenTree, turns: list[Turn]) -> Iterator[_ConversationEntry]:
    """List a branch whose prompts came as text or ids: each reply, and the text that stands before it."""
    ids = tree.ids(turns[-1])
    vocabulary = _model(run, turns[-1].policy).vocabulary
    start = 0
    for turn in turns:
        text = vocabulary.decode(ids[start : turn.prompt_length].tolist())
        yield Message("user", (Text(text),), name="raw prompt")
        yield _ReplyEntry(turn=turn.number)
        start = turn.length


def _forks(run: RunFolder, tree: TokenTree) -> Iterator[BranchPoint]:
    for policy in sorted({turn.policy for turn in tree.turns if not turn.hosted}):
        yield from branches_of(_model(run, policy), tree, History(run.record().history), policy)


def _describe(episode: EpisodeRecord, turn: Turn, frozen: set[str]) -> dict[str, Any]:
    return turn.summary() | {
        "reply": turn.reply,
        "hosted": turn.hosted,
        "versions": sorted(set(turn.versions.tolist())),
        "seconds": turn.ended - turn.started,
        "untrained": _why_untrained(episode, turn, frozen),
    }


def _why_untrained(episode: EpisodeRecord, turn: Turn, frozen: set[str]) -> str | None:
    reasons = {
        "a hosted model": turn.hosted,
        "a frozen policy": turn.policy in frozen,
        "an evaluation": episode.settings.evaluation,
        "never scored": episode.status in ("failed", "expired") and turn.number not in episode.outcome.turn_rewards,
        "not delivered": not turn.delivered,
        "a side call": turn.side,
        "greedy": turn.sampling.greedy,
        "steered by a penalty, a bias or a schema": not turn.trainable,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _model(run: RunFolder, policy: str) -> ChatModel:
    folder = run.policies().get(policy, run.policy()).tokenizer
    return _load(folder, folder.stat().st_mtime_ns)


@functools.lru_cache(8)
def _load(folder: Path, _written: int) -> ChatModel:
    """Load a tokenizer. A run may be deleted and another begun in its place, so the cache also goes by the time."""
    return ChatModel.load(ModelFiles(folder))
