"""`longrein export`: a run's episodes as files that other tools read."""

import itertools
import json
from collections.abc import Iterator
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
from longrein.types.turns import DEFAULT_POLICY

FORMAT = 1
_Episodes = Iterator[tuple[EpisodeRecord, TokenTree]]


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    PARQUET = "parquet"
    SFT = "sft"

    @property
    def file_name(self) -> str:
        return {"jsonl": "episodes.jsonl", "parquet": "sequences.parquet", "sft": "sft.jsonl"}[self]


def export(
    run: RunFolder, kind: ExportFormat, output: Path, min_reward: float | None = None, policy: str | None = None
) -> int:
    """Returns how many rows it wrote. With `policy`, they are of that one of the `[policies]`."""
    if output.is_dir():
        raise LongreinError(f"{output} is a folder. Name a file, such as {output / kind.file_name}.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with Trajectories.in_folder(run.trajectories) as stored, atomically(output, private=True) as draft:
            episodes = ((episode, stored.tree(episode.id)) for episode in stored.episodes())
            if kind == ExportFormat.PARQUET:
                return _write_parquet(_sequences(episodes, policy, min_reward), draft, named=run.names_policies)
            return _write_lines((_chats if kind == ExportFormat.SFT else _whole)(episodes, policy, min_reward), draft)
    except OSError as error:
        raise LongreinError(f"Cannot write {output}: {error.strerror or error}.") from error


def _reaches(outcome: Outcome, min_reward: float | None) -> bool:
    rewards = outcome.turn_rewards.values() if outcome.reward is None else [outcome.reward]
    return min_reward is None or any(reward >= min_reward for reward in rewards)


def _whole(episodes: _Episodes, policy: str | None, min_reward: float | None) -> Iterator[dict[str, Any]]:
    for episode, tree in episodes:
        outcome = tree.outcome_for(policy, episode.outcome) if policy else episode.outcome
        if (not policy or tree.turns_of(policy)) and _reaches(outcome, min_reward):
            yield {"format": FORMAT, **episode.summary(), **tree.describe(episode)}


def _sequences(episodes: _Episodes, policy: str | None, min_reward: float | None) -> Iterator[dict[str, Any]]:
    for episode, tree in episodes:
        for sequence in tree.sequences(trained=not episode.settings.evaluation):
            outcome = tree.outcome_for(sequence.policy, episode.outcome)
            if policy in (None, sequence.policy) and _reaches(outcome, min_reward):
                yield {**episode.summary(), "episode": episode.id, "reward": outcome.reward, **vars(sequence)}


def _chats(episodes: _Episodes, policy: str | None, min_reward: float | None) -> Iterator[dict[str, Any]]:
    """Each conversation that no other one continues. Held-out and failed episodes are no examples to learn from."""
    for episode, tree in episodes:
        if episode.settings.evaluation or episode.status == "failed":
            continue
        for branch in (branch for branch in tree.branches() if policy in (None, branch[0].policy)):
            outcome = tree.outcome_for(branch[0].policy, episode.outcome)
            whose = {} if branch[0].policy == DEFAULT_POLICY else {"policy": branch[0].policy}
            usable = (turn for turn in reversed(branch) if turn.delivered and not (turn.request.raw or turn.side))
            for last in usable:
                reward = outcome.turn_rewards.get(last.number) if outcome.reward is None else outcome.reward
                if min_reward is None or (reward is not None and reward >= min_reward):
                    asked = tree.conversation(last)
                    chat = {"messages": [message.as_chat() for message in (*asked.messages, last.reply)]}
                    tools = {"tools": found} if (found := json.loads(asked.template_args.tools)) else {}
                    if arguments := json.loads(asked.template_args.template_kwargs):
                        chat["chat_template_kwargs"] = arguments
                    yield {**chat, **tools, "episode": episode.id, "reward": reward, **whose}
                    break


def _write_lines(rows: Iterator[dict[str, Any]], path: Path) -> int:
    with path.open("wb") as file:
        return sum(bool(file.write(msgspec.json.encode(row) + b"\n")) for row in rows)


def _write_parquet(rows: Iterator[dict[str, Any]], path: Path, *, named: bool) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = dict.fromkeys(("episode", "task", "group", "status"), pa.string()) | {
        "evaluation": pa.bool_(),
        "reward": pa.float64(),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float64()),
        "versions": pa.list_(pa.int32()),
    }
    columns |= {"policy": pa.string()} if named else {}
    schema, count = pa.schema(columns, {"longrein_format": str(FORMAT)}), 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        while batch := list(itertools.islice(rows, 256)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count
