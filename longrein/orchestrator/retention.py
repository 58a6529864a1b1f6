"""Keeping a run folder's episodes and logs within `keep_gb`."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from longrein.gateway.episodes import EpisodeRegistry

CHECK_SECONDS = 2
LOG_SHARE = 0.05
"""The share of the limit that the log files may take together."""


async def retain(
    episodes: EpisodeRegistry, logs: Path, keep_gb: float | None, needed_since: Callable[[], float] = time.time
) -> None:
    """Delete the oldest episodes and log lines beyond the limit, until cancelled.

    Episodes that are in use, or were opened at `needed_since()` or later, stay.
    """
    if keep_gb is None:
        return
    log_bytes = keep_gb * 1e9 * LOG_SHARE
    episode_bytes = int(keep_gb * 1e9 * (1 - LOG_SHARE))
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        log_files = list(logs.rglob("*.log"))
        for path in log_files:
            await asyncio.to_thread(_keep_end, path, int(log_bytes / len(log_files)))
        while await episodes.writer.drop_oldest(episode_bytes, needed_since(), episodes.needed()):
            pass  # Each call deletes a few, so that calls to the gateway get their turn.


def _keep_end(path: Path, limit: int) -> None:
    """Cut a file that is over the limit to its last lines. It is done in place, since a process appends to it."""
    size = path.stat().st_size
    if size <= limit:
        return
    with path.open("r+b") as file:
        file.seek(size - limit // 2)
        _, _, last_lines = file.read().partition(b"\n")
        file.seek(0)
        file.write(last_lines)
        file.truncate()
