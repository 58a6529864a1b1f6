"""Keeping a run folder's episodes and logs within `keep_gb`."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from longrein.gateway.episodes import EpisodeRegistry

CHECK_SECONDS = 2
LOG_SHARE = 0.05
"""Of the bound, what the log files may take together."""


async def retain(
    episodes: EpisodeRegistry, logs: Path, keep_gb: float | None, needed_since: Callable[[], float] = time.time
) -> None:
    """Deletes the oldest episodes, until cancelled. Those in use, or opened at `needed_since` or later, stay."""
    while keep_gb is not None:
        await asyncio.sleep(CHECK_SECONDS)
        files = list(logs.rglob("*.log"))
        for path in files:
            await asyncio.to_thread(_keep_end, path, int(keep_gb * 1e9 * LOG_SHARE / len(files)))
        while await episodes.shard.drop_oldest(int(keep_gb * 1e9 * (1 - LOG_SHARE)), needed_since(), episodes.needed()):
            pass


def _keep_end(path: Path, limit: int) -> None:
    """In place, since a running process appends to the file."""
    if (size := path.stat().st_size) > limit:
        with path.open("r+b") as file:
            file.seek(size - limit // 2)
            end = file.read().partition(b"\n")[2]
            file.seek(0)
            file.truncate(file.write(end))
