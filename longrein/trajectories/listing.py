"""Filtered and sorted pages of episodes, whose cost follows the page's length and not the run's."""

import itertools
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from longrein.trajectories import rows, schema, search
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import EpisodeStatus

Cursor = tuple[float | None, float, str]
"""Where an episode is in a list: the value that is sorted by, when it opened, and its id."""
ListRow = dict[str, Any]

_SEARCH_EPISODES = 500
_SEARCH_SECONDS = 0.25
"""A search ends its page after this long, or after `_SEARCH_EPISODES` episodes."""
_FEW_MATCHES = 1000
_PREVIEW_CHARACTERS = 160
SHORT_ID = 8
"""How many characters of an id a list shows."""
_FILTERS = {
    "task": "task = :task",
    "task_contains": "task GLOB :task_glob",
    "group": "group_id = :group",
    "version": "{version} = :version",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
}
_LIVE_COLUMNS = {name: f"iif(status = 'open', {counted}, {name})" for name, counted in schema.FROM_TURNS.items()}
"""The columns that come from the turns, as they are now. The listing has them out of date for an open episode."""
_STORED_COLUMNS = {name: name for name in _LIVE_COLUMNS}
_ROW = f"""
    SELECT id, opened, status, task, group_id AS "group", evaluation, reward, seconds,
        {", ".join(f"{value} AS {name}" for name, value in _LIVE_COLUMNS.items())},
        iif(status = 'failed', (SELECT json_extract(outcome, '$.fault') FROM episodes WHERE id = :id), NULL) AS fault,
        (SELECT reply FROM turns WHERE episode = id AND NOT side ORDER BY number DESC LIMIT 1) AS reply
    FROM listing WHERE id = :id
"""
_STRETCHES = """
    SELECT id, began, iif(
        ended IS NULL OR (began = opened AND seconds > 600),
        ifnull((SELECT ended FROM turns WHERE episode = id ORDER BY number DESC LIMIT 1), began),
        ended
    ) FROM listing
"""
"""An episode with no span before it opened ran elsewhere, or was cut off when its run stopped. It may have been
ended days later, so if it took long, it counts only until its last turn."""


class Query(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which episodes to list, and in what order. A filter that is None lets all through."""

    task: str | None = None
    task_contains: str | None = None
    """A part of the task's id, in any case."""
    group: str | None = None
    version: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    """The first weight version that the episode sampled from."""
    status: EpisodeStatus | None = None
    evaluation: bool | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    search: str = ""
    """Text in an id, a task, a message, a fault or a log, in any case."""
    sort: Literal["opened", "reward", "turns", "tokens", "seconds"] = "opened"
    ascending: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 50

    @property
    def filters_rewards(self) -> bool:
        """Whether only episodes with a reward can pass."""
        return self.min_reward is not None or self.max_reward is not None


class EpisodePage(msgspec.Struct, frozen=True, kw_only=True):
    """One page of a list of episodes."""

    episodes: list[ListRow]
    looked_at: int
    """How many episodes were read for it, which in a search is more than it shows."""
    next: Cursor | None
    """Where to go on. A search reads episodes for a moment at a time, so it can have this with a short page."""


class Stretch(NamedTuple):
    """When an episode was at work, in seconds since the epoch."""

    episode: str
    started: float
    ended: float


@dataclass(frozen=True, kw_only=True)
class _Segment:
    """The episodes of one status, in training or in evaluation, that pass a query's filters.

    They lie together in each index, in order. So a list is read segment by segment, and then merged.
    """

    index: str
    columns: dict[str, str]
    """The SQL for the columns that come from the turns."""
    where: str
    values: dict[str, Any]


def page(stored: Trajectories, query: Query, after: Cursor | None = None) -> EpisodePage:
    """List the episodes that follow the cursor `after`, or the first ones.

    An episode whose id is searched for comes first, so that it is found at once however old it is.
    """
    pattern = search.pattern_for(query.search)
    named = _named_by_search(stored, query)
    episodes: list[ListRow] = []
    if after is None:
        episodes += filter(None, (_row(stored, episode_id) for episode_id in named))
    most = _SEARCH_EPISODES if pattern else query.limit
    cursors = _cursors(stored, query, after, most + 1)
    deadline = time.monotonic() + _SEARCH_SECONDS
    looked_at = 0
    for _, _, episode_id in cursors[:most]:
        looked_at += 1
        row = None if episode_id in named else _matching_row(stored, episode_id, pattern)
        if row is not None:
            episodes.append(row)
        if len(episodes) >= query.limit or (pattern and time.monotonic() > deadline):
            break
    has_more = looked_at < len(cursors)
    return EpisodePage(episodes=episodes, looked_at=looked_at, next=cursors[looked_at - 1] if has_more else None)


def count(stored: Trajectories) -> int:
    """Count all the episodes."""
    return sum(row[0] for row in stored.select("SELECT count(*) FROM listing", {}))


def count_filtered(stored: Trajectories, query: Query) -> int:
    """Count the episodes that pass the query's filters. Its search is left aside, as that would read them all."""
    total = 0
    for segment in _segments(query, _best_index(stored, query)):
        statement = f"SELECT count(*) FROM listing INDEXED BY {segment.index} WHERE {segment.where}"
        total += sum(row[0] for row in stored.select(statement, segment.values))
    return total


def ids_starting_with(stored: Trajectories, start: str) -> list[str]:
    """Find up to two ids in each shard that begin so, which is enough to tell whether `start` names one episode."""
    statement = "SELECT id FROM episodes WHERE id >= :start AND id < :start || char(1114111) ORDER BY id LIMIT 2"
    return [row["id"] for row in stored.select(statement, {"start": start})]


def rewards_by_version(stored: Trajectories, task: str) -> list[ListRow]:
    """Compute a task's mean reward under each version, apart for training and evaluation.

    A hosted model's version is None.
    """
    statement = """
        SELECT evaluation, version, count(reward), total(reward) FROM listing INDEXED BY by_task
        WHERE task = :task AND status = 'finished' AND reward IS NOT NULL GROUP BY 1, 2
    """
    sums: dict[tuple[int | None, int], tuple[int, float]] = {}
    for evaluation, version, episodes, total in stored.select(statement, {"task": task}):
        earlier_episodes, earlier_total = sums.get((version, evaluation), (0, 0))
        sums[version, evaluation] = (earlier_episodes + episodes, earlier_total + total)
    means = [
        {"version": version, "evaluation": bool(evaluation), "episodes": episodes, "reward": total / episodes}
        for (version, evaluation), (episodes, total) in sums.items()
    ]
    return sorted(means, key=lambda mean: (mean["version"] or 0, mean["evaluation"]))


def stretches(stored: Trajectories) -> list[Stretch]:
    """List when each episode was at work."""
    return [Stretch(*row) for row in stored.select(_STRETCHES, {})]


def _named_by_search(stored: Trajectories, query: Query) -> list[str]:
    """Find the episodes that pass the filters, and whose id begins with the text of the search."""
    start = query.search.strip().lower()
    if len(start) < SHORT_ID:
        return []
    named = []
    for episode_id in ids_starting_with(stored, start):
        for segment in _segments(query, "by_opened"):
            statement = f"SELECT id FROM listing WHERE id = :id AND {segment.where}"
            if stored.select(statement, segment.values | {"id": episode_id}):
                named.append(episode_id)
                break
    return named


def _cursors(stored: Trajectories, query: Query, after: Cursor | None, limit: int) -> list[Cursor]:
    """Find the next episodes in the query's order.

    Those with nothing to sort by, such as no reward, come last in either direction.
    """
    segments = list(_segments(query, _best_index(stored, query)))

    def merged(after: Cursor | None, *, with_value: bool) -> list[Cursor]:
        cursors: list[Cursor] = []
        for segment in segments:
            cursors += map(tuple, _select_segment(stored, query, segment, after, limit, with_value=with_value))
        return sorted(cursors, key=lambda cursor: (cursor[0] or 0, cursor[1:]), reverse=not query.ascending)

    if after is not None and after[0] is None:
        return merged(after, with_value=False)[:limit]
    cursors = merged(after, with_value=True)
    if len(cursors) < limit and query.sort != "opened":
        cursors += merged(None, with_value=False)
    return cursors[:limit]


def _select_segment(
    stored: Trajectories, query: Query, segment: _Segment, after: Cursor | None, limit: int, *, with_value: bool
) -> list[sqlite3.Row]:
    """Select a segment's next cursors, among the episodes that have a value to sort by or those that have none."""
    sorted_by = segment.columns.get(query.sort, query.sort)
    order = {"opened": ":opened", "id": ":id"}  # Each column, with the parameter that holds the cursor's value of it.
    if with_value:
        order = {sorted_by: ":value"} | order
        conditions = [segment.where, f"{sorted_by} IS NOT NULL"]
    else:
        conditions = [segment.where, f"{sorted_by} IS NULL"]
    direction, beyond = ("ASC", ">") if query.ascending else ("DESC", "<")
    values = segment.values
    if after is not None:
        conditions.append(f"({', '.join(order)}) {beyond} ({', '.join(order.values())})")
        values = values | dict(zip(("value", "opened", "id"), after, strict=True))
    statement = f"""
        SELECT {sorted_by}, opened, id FROM listing INDEXED BY {segment.index} WHERE {" AND ".join(conditions)}
        ORDER BY {", ".join(f"{column} {direction}" for column in order)} LIMIT {limit}
    """
    return stored.select(statement, values)


def _best_index(stored: Trajectories, query: Query) -> str:
    """Choose the index for a query, since a shard has no statistics for SQLite to choose by."""
    for name in ("group", "task", "version"):
        if getattr(query, name) is not None:
            return f"by_{name}"
    if query.sort == "reward" or not query.filters_rewards:
        return f"by_{query.sort}"
    # A few matches are quicker to find by their reward and sort, than to come upon in the order of the list.
    matches = 0
    for segment in _segments(query, "by_reward"):
        some = f"SELECT 1 FROM listing INDEXED BY by_reward WHERE {segment.where} LIMIT {_FEW_MATCHES}"
        matches += sum(row[0] for row in stored.select(f"SELECT count(*) FROM ({some})", segment.values))
    return "by_reward" if matches < _FEW_MATCHES else f"by_{query.sort}"


def _segments(query: Query, index: str) -> Iterator[_Segment]:
    """Yield the segments that can hold episodes which pass the query's filters."""
    statuses = get_args(EpisodeStatus)
    if query.status is not None:
        statuses = (query.status,)
    elif query.filters_rewards:
        statuses = ("finished",)
    evaluations = (False, True) if query.evaluation is None else (query.evaluation,)
    filters = [condition for name, condition in _FILTERS.items() if getattr(query, name) is not None]
    where = " AND ".join(["status = :status", "evaluation = :evaluation", *filters])
    values = msgspec.structs.asdict(query) | {"task_glob": _glob_for(query.task_contains or "")}
    for status, evaluation in itertools.product(statuses, evaluations):
        is_open = status == "open"  # Then the other indexes are out of date.
        columns = _LIVE_COLUMNS if is_open else _STORED_COLUMNS
        yield _Segment(
            index="by_opened" if is_open else index,
            columns=columns,
            where=where.format(**columns),
            values=values | {"status": status, "evaluation": evaluation},
        )


def _glob_for(part: str) -> str:
    """Write a GLOB for any text that holds `part`, in any case. SQLite's LIKE knows only the cases of ASCII."""
    glob = ""
    for character in part.strip():
        cases = {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
        if len(cases) > 1 or character in "*?[":
            glob += f"[{''.join(cases)}]"
        else:
            glob += character
    return f"*{glob}*"


def _row(stored: Trajectories, episode_id: str) -> ListRow | None:
    """Describe an episode for a list. Returns None if retention has just deleted it."""
    selected = stored.select(_ROW, {"id": episode_id})
    if not selected:
        return None
    row = dict(selected[0])
    preview = _preview(row.pop("fault"), row.pop("reply"))
    return row | {"evaluation": bool(row["evaluation"]), "preview": preview[:_PREVIEW_CHARACTERS]}


def _preview(fault: str | None, last_reply: str | None) -> str:
    if fault:
        return fault
    if not last_reply:
        return ""
    parts = rows.decode("reply", last_reply).parts
    return search.as_shown(parts[-1]) if parts else ""


def _matching_row(stored: Trajectories, episode_id: str, pattern: search.Pattern | None) -> ListRow | None:
    """Describe an episode with the place where it holds the pattern. Returns None if it does not hold it."""
    if pattern is None:
        return _row(stored, episode_id)
    match = search.first_match(stored, episode_id, pattern)
    if match is None:
        return None
    row = _row(stored, episode_id)
    if row is None:
        return None
    return row | {"found_in": match.place, "preview": match.excerpt[:_PREVIEW_CHARACTERS]}
