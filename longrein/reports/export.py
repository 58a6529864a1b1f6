"""`longrein export`: a run's episodes as files that other tools read."""

import itertools
import json
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec

from longrein.core.episodes import Episode
from longrein.core.errors import LongreinError
from longrein.core.files import atomically
from longrein.core.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree

FORMAT = 1
_Episodes = Iterator[tuple[Episode, TokenTree]]


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    PARQUET = "parquet"
    SFT = "sft"

    @property
    def file_name(self) -> str:
        return {"jsonl": "episodes.jsonl", "parquet": "sequences.parquet", "sft": "sft.jsonl"}[self]


def export(run: RunFolder, kind: ExportFormat, output: Path, min_reward: float | None = None) -> int:
    """Returns how many rows it wrote."""

    def wanted(episode: Episode) -> bool:
        rewards = (
            [episode.outcome.reward] if episode.outcome.reward is not None else episode.outcome.turn_rewards.values()
        )
        return min_reward is None or any(reward >= min_reward for reward in rewards)

    if output.is_dir():
        raise LongreinError(f"{output} is a folder. Name a file, such as {output / kind.file_name}.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with Trajectories.in_folder(run.trajectories) as stored, atomically(output) as draft:
            episodes = ((episode, stored.tree(episode.id)) for episode in stored.episodes() if wanted(episode))
            if kind == ExportFormat.PARQUET:
                return _write_parquet(_sequences(episodes), draft)
            return _write_lines(_chats(episodes, min_reward) if kind == ExportFormat.SFT else _whole(episodes), draft)
    except OSError as error:
        raise LongreinError(f"Cannot write {output}: {error.strerror or error}.") from error


def _whole(episodes: _Episodes) -> Iterator[dict[str, Any]]:
    for episode, tree in episodes:
        yield {"format": FORMAT, **episode.summary(), **tree.describe(episode)}


def _sequences(episodes: _Episodes) -> Iterator[dict[str, Any]]:
    for episode, tree in episodes:
        for sequence in tree.describe(episode)["sequences"]:
            yield {**episode.summary(), "episode": episode.id, **sequence}


def _chats(episodes: _Episodes, min_reward: float | None) -> Iterator[dict[str, Any]]:
    """Each conversation that no other one continues. Held-out and failed episodes are no examples to learn from."""
    for episode, tree in episodes:
        if episode.settings.evaluation or episode.status == "failed":
            continue
        for branch in tree.branches():
            usable = (turn for turn in reversed(branch) if turn.delivered and not (turn.request.raw or turn.side))
            for last in usable:
                reward = (
                    episode.outcome.turn_rewards.get(last.number)
                    if episode.outcome.reward is None
                    else episode.outcome.reward
                )
                if min_reward is None or (reward is not None and reward >= min_reward):
                    asked = tree.conversation(last)
                    chat = {"messages": [message.as_chat() for message in (*asked.messages, last.reply)]}
                    tools = {"tools": found} if (found := json.loads(asked.framing.tools)) else {}
                    yield {**chat, **tools, "episode": episode.id, "reward": reward}
                    break


def _write_lines(rows: Iterator[dict[str, Any]], path: Path) -> int:
    with path.open("wb") as file:
        return sum(bool(file.write(msgspec.json.encode(row) + b"\n")) for row in rows)


def _write_parquet(rows: Iterator[dict[str, Any]], path: Path) -> int:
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
    schema, count = pa.schema(columns, {"longrein_format": str(FORMAT)}), 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        while batch := list(itertools.islice(rows, 256)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count
