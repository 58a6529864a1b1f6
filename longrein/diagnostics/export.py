"""`longrein export`: a run's episodes as files that other tools read."""

import itertools
import json
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec

from longrein.runtime.files import atomically
from longrein.runtime.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord, Outcome
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, Turn

FORMAT = 1
_PARQUET_BATCH_ROWS = 256
_Episodes = Iterator[tuple[EpisodeRecord, TokenTree]]
_ExportedRows = Iterator[dict[str, Any]]


class ExportFormat(StrEnum):
    """What an export of episodes has a row for."""

    JSONL = "jsonl"
    """Each episode, whole."""
    PARQUET = "parquet"
    """Each token sequence, with its loss mask and logprobs."""
    SFT = "sft"
    """Each conversation, as chat messages."""

    @property
    def file_name(self) -> str:
        """The default name of the output."""
        return {"jsonl": "episodes.jsonl", "parquet": "sequences.parquet", "sft": "sft.jsonl"}[self]


def export(
    run: RunFolder, kind: ExportFormat, output: Path, min_reward: float | None = None, policy: str | None = None
) -> int:
    """Write a run's episodes to a file, and return the number of rows. `policy` keeps one of the `[policies]`."""
    if output.is_dir():
        raise LongreinError(f"{output} is a folder. Name a file, such as {output / kind.file_name}.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with Trajectories.in_folder(run.trajectories) as stored, atomically(output, private=True) as draft:
            episodes = ((episode, stored.tree(episode.id)) for episode in stored.episodes())
            if kind == ExportFormat.PARQUET:
                rows = _sequence_rows(episodes, policy, min_reward)
                return _write_parquet(rows, draft, with_policy=run.names_policies)
            if kind == ExportFormat.SFT:
                return _write_lines(_chat_rows(episodes, policy, min_reward), draft)
            return _write_lines(_episode_rows(episodes, policy, min_reward), draft)
    except OSError as error:
        raise LongreinError(f"Cannot write {output}: {error.strerror or error}.") from error


def _reaches(outcome: Outcome, min_reward: float | None) -> bool:
    """Say whether an episode's reward is high enough. If only its turns have rewards, any of those will do."""
    if min_reward is None:
        return True
    if outcome.reward is None:
        return any(reward >= min_reward for reward in outcome.turn_rewards.values())
    return outcome.reward >= min_reward


def _episode_rows(episodes: _Episodes, policy: str | None, min_reward: float | None) -> _ExportedRows:
    for episode, tree in episodes:
        outcome = episode.outcome
        if policy is not None:
            if not tree.turns_of(policy):
                continue
            outcome = tree.outcome_for(policy, outcome)
        if _reaches(outcome, min_reward):
            yield {"format": FORMAT, **episode.summary(), **tree.describe(episode)}


def _sequence_rows(episodes: _Episodes, policy: str | None, min_reward: float | None) -> _ExportedRows:
    for episode, tree in episodes:
        for sequence in tree.sequences(trained=not episode.settings.evaluation):
            outcome = tree.outcome_for(sequence.policy, episode.outcome)
            if policy in (None, sequence.policy) and _reaches(outcome, min_reward):
                yield {**episode.summary(), "episode": episode.id, "reward": outcome.reward, **vars(sequence)}


def _chat_rows(episodes: _Episodes, policy: str | None, min_reward: float | None) -> _ExportedRows:
    """Yield each conversation that no other continues. Held-out and failed episodes are no examples to learn from."""
    for episode, tree in episodes:
        if episode.settings.evaluation or episode.status == "failed":
            continue
        for branch in tree.branches():
            if policy not in (None, branch[0].policy):
                continue
            row = _chat_row(episode, tree, branch, min_reward)
            if row is not None:
                yield row


def _chat_row(
    episode: EpisodeRecord, tree: TokenTree, branch: Sequence[Turn], min_reward: float | None
) -> dict[str, Any] | None:
    """Return a branch's conversation up to its last chat reply that was delivered and has a high enough reward."""
    policy = branch[0].policy
    outcome = tree.outcome_for(policy, episode.outcome)
    for turn in reversed(branch):
        if not turn.delivered or turn.request.raw or turn.side:
            continue
        reward = outcome.turn_rewards.get(turn.number) if outcome.reward is None else outcome.reward
        if min_reward is not None and (reward is None or reward < min_reward):
            continue

        request = tree.conversation(turn)
        row: dict[str, Any] = {"messages": [message.as_chat() for message in (*request.messages, turn.reply)]}
        template_kwargs = json.loads(request.template_args.template_kwargs)
        if template_kwargs:
            row["chat_template_kwargs"] = template_kwargs
        tools = json.loads(request.template_args.tools)
        if tools:
            row["tools"] = tools
        row["episode"] = episode.id
        row["reward"] = reward
        if policy != DEFAULT_POLICY:
            row["policy"] = policy
        return row
    return None


def _write_lines(rows: _ExportedRows, path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            file.write(msgspec.json.encode(row) + b"\n")
            count += 1
    return count


def _write_parquet(rows: _ExportedRows, path: Path, *, with_policy: bool) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "episode": pa.string(),
        "task": pa.string(),
        "group": pa.string(),
        "status": pa.string(),
        "evaluation": pa.bool_(),
        "reward": pa.float64(),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float64()),
        "versions": pa.list_(pa.int32()),
    }
    if with_policy:
        columns["policy"] = pa.string()
    schema = pa.schema(columns, {"longrein_format": str(FORMAT)})
    count = 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        while batch := list(itertools.islice(rows, _PARQUET_BATCH_ROWS)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count
