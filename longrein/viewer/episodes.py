"""One episode, as its conversation and as its tokens."""

import codecs
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from longrein.diagnostics.branches import Branch, branches_of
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


class _Reply(msgspec.Struct, frozen=True):
    turn: int


class _Tools(msgspec.Struct, frozen=True):
    tools: str


def conversation(run: RunFolder, episode_id: str) -> dict[str, Any]:
    """Branches share most of their messages, so each names its own by their places in one list."""
    episode, tree = _read(run, episode_id)
    frozen = frozen_policies(run)
    asked, places, branches = _requests(run, tree), dict[Message | _Reply | _Tools, int](), []
    for turns in [*tree.branches(), *_hosted_branches(tree, asked)]:
        said = _as_messages(asked[turns[-1]], turns[-1]) if turns[-1] in asked else _as_text(run, tree, turns)
        messages = [places.setdefault(each, len(places)) for each in said]
        branches.append({"turns": [turn.number for turn in turns], "tokens": turns[-1].length, "messages": messages})
    return episode.summary() | {
        "turns": [_describe(episode, turn, frozen) for turn in tree.turns],
        "several_policies": len(run.policies().keys() | {turn.policy for turn in tree.turns}) > 1,
        "messages": list(places),
        "branches": branches,
        "forks": list(_forks(run, tree)) if len(branches) > 1 else [],
        "spans": episode_spans(episode, tree.turns),
    }


def tokens(run: RunFolder, episode_id: str, branch: int) -> dict[str, Any]:
    """A character that takes several tokens goes with the last of them."""
    episode, tree = _read(run, episode_id)
    frozen = frozen_policies(run)
    if not 0 <= branch < len(branches := tree.branches()):
        raise RequestError(f"There is no branch {branch}: the episode has {len(branches)}, counted from 0.", status=404)
    leaf = branches[branch][-1]
    ids, vocabulary = tree.ids(leaf).tolist(), _model(run, leaf.policy).vocabulary
    spellings = {token: vocabulary.token_bytes(token) for token in set(ids)}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [decoder.decode(spellings[token]) for token in ids]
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
    """The start of an id, as a list shows it, is enough."""
    with Trajectories.in_folder(run.trajectories, briefly=True) as stored:
        ids = listing.ids_starting_with(stored, episode_id)
        if len(ids) > 1:
            raise RequestError(f"Several episodes' ids begin with {episode_id!r}. Give more of the id.", status=400)
        if ids and (episode := stored.episode(ids[0])):
            return episode, stored.tree(episode.id)
    raise RequestError(f"This run has no episode {episode_id!r}. With keep_gb, the oldest are deleted.", status=404)


def _requests(run: RunFolder, tree: TokenTree) -> dict[Turn, HistoryNode]:
    """A hosted model's turns have no tokens that an echo must match, so they are recognised the looser way."""
    mode, histories, asked = run.record().history, dict[str, History](), {}
    for turn in (turn for turn in tree.turns if not turn.request.raw):
        history = histories.setdefault(turn.policy, History("sampled" if turn.hosted else mode))
        asked[turn] = history.find(tree.conversation(turn))
        history.record(asked[turn], turn)
    return asked


def _hosted_branches(tree: TokenTree, asked: dict[Turn, HistoryNode]) -> list[list[Turn]]:
    """With no tokens to go by, a turn is on the branch of the last one that echoes it."""
    left, branches = [turn for turn in tree.turns if turn.hosted], []
    while left:
        held = {left[-1], *(node.sampled_turn for node in asked[left[-1]].since())}
        branches.append([turn for turn in left if turn in held])
        left = [turn for turn in left if turn not in held]
    return branches[::-1]


def _as_messages(request: HistoryNode, turn: Turn) -> Iterator[Message | _Reply | _Tools]:
    if request.template_args.tools != TemplateArgs().tools:
        yield _Tools(request.template_args.tools)
    yield from (_Reply(node.sampled_turn.number) if node.sampled_turn else node.message for node in request.since())
    yield _Reply(turn.number)


def _as_text(run: RunFolder, tree: TokenTree, turns: list[Turn]) -> Iterator[Message | _Reply]:
    """For prompts that came as text or ids: what stands between the replies."""
    ids, vocabulary = tree.ids(turns[-1]), _model(run, turns[-1].policy).vocabulary
    for start, turn in zip([0, *(turn.length for turn in turns)], turns, strict=False):
        yield Message("user", (Text(vocabulary.decode(ids[start : turn.prompt_length].tolist())),), name="raw prompt")
        yield _Reply(turn.number)


def _forks(run: RunFolder, tree: TokenTree) -> Iterator[Branch]:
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
    folder = run.policies().get(policy, run).tokenizer
    return _load(folder, folder.stat().st_mtime_ns)


@functools.lru_cache(8)
def _load(folder: Path, _written: int) -> ChatModel:
    """A run may be deleted and another begun in its place, so the time of writing is part of the key."""
    return ChatModel.load(ModelFiles(folder))
