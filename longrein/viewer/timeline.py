"""A stretch of a run's time, with no more spans than a page can draw."""

import heapq
from typing import Any

from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.timeline import TimelineFile
from longrein.trajectories import listing
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.timeline import episode_spans

MAX_EPISODES = 300
MAX_EPISODE_SPANS = 8000
MAX_RUN_SPANS = 2000
LAST_STEPS = 8
"""How many steps the window holds if the page asks for no times."""
MIN_IDLE_SECONDS = 60
"""A longer time in which nothing ran is cut out of the axis."""


def window(run: RunFolder, start: float | None, end: float | None) -> dict[str, Any]:
    """Return the run's spans and a sample of its episodes between two times, in seconds since the epoch."""
    spans = TimelineFile(run.timeline).read()
    with Trajectories.in_folder(run.trajectories, briefly=True) as stored:
        stretches = listing.stretches(stored)
        busy = [(span.started, span.ended) for span in spans if span.name != "paused"]
        busy += [(stretch.started, stretch.ended) for stretch in stretches]
        first = min((started for started, _ in busy), default=0)
        last = max((ended for _, ended in busy), default=0)
        if start is None:
            steps = [span.started for span in spans if span.name == "step"]
            start = steps[-LAST_STEPS] if len(steps) > LAST_STEPS else first
        if end is None:
            end = last
        at_work = [stretch.episode for stretch in stretches if stretch.ended >= start and stretch.started <= end]
        # Ids are random, so the first by id are an even sample.
        episodes = _episodes(stored, heapq.nsmallest(MAX_EPISODES, at_work), start, end)
    inside = [span for span in spans if span.ended >= start and span.started <= end]
    return {
        "first": first,
        "last": last,
        "start": start,
        "end": end,
        "idle": _gaps_between(busy),
        "spans": heapq.nlargest(MAX_RUN_SPANS, inside, key=lambda span: span.seconds),
        "episodes": episodes,
        "at_work": len(at_work),
        "whole": len(inside) <= MAX_RUN_SPANS and len(episodes) == len(at_work),
    }


def _episodes(stored: Trajectories, ids: list[str], start: float, end: float) -> list[dict[str, Any]]:
    """Describe as many of the episodes as there is room for, each with its spans in the window."""
    episodes = []
    room = MAX_EPISODE_SPANS
    for episode_id in ids:
        episode = stored.episode(episode_id)
        if episode is None:  # A live run has just deleted it.
            continue
        spans = episode_spans(episode, stored.tree(episode.id).turns)
        shown = [span for span in spans if span.ended >= start and span.started <= end]
        about = {"id": episode.id, "task": episode.settings.task, "status": episode.status}
        episodes.append(about | {"reward": episode.outcome.reward, "spans": shown})
        room -= len(shown)
        if room <= 0:
            break
    return episodes


def _gaps_between(busy: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """List the start and end of each long time that none of the busy stretches covers, in order."""
    gaps = []
    busy_until = min((started for started, _ in busy), default=0)
    for started, ended in sorted(busy):
        if started - busy_until > MIN_IDLE_SECONDS:
            gaps.append((busy_until, started))
        busy_until = max(busy_until, ended)
    return gaps
