"""Filtered and sorted pages of episodes, whose cost follows the page's length and not the run's."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from longrein.trajectories import schema, search
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import EpisodeStatus

Place = tuple[float | None, float, str]
"""Where an episode is in a list: the value that is sorted by, when it opened, and its id."""
Row = dict[str, Any]

_SEARCH_EPISODES, _SEARCH_SECONDS = 500, 0.25
_FEW = 1000
_PREVIEW = 160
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
_LIVE = {name: f"iif(status = 'open', {counted}, {name})" for name, counted in schema.FROM_TURNS.items()}
_STORED = {name: name for name in _LIVE}
_ROW = f"""
    SELECT id, opened, status, task, group_id AS "group", evaluation, reward, seconds,
        {", ".join(f"{value} AS {name}" for name, value in _LIVE.items())},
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
"""An episode with no span before it opened was played elsewhere, or was cut off when its run stopped. It may have been
ended days later, so if it took long, it counts only until its last turn."""


class Query(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    task: str | None = None
    task_contains: str | None = None
    """A part of the task's id, in any case."""
    group: str | None = None
    version: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    """The first that the episode sampled from."""
    status: EpisodeStatus | None = None
    evaluation: bool | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    search: str = ""
    """Text in an id, a task, a message, a fault or a log, in any case."""
    sort: Literal["opened", "reward", "turns", "tokens", "seconds"] = "opened"
    ascending: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 50


class Page(msgspec.Struct, frozen=True):
    episodes: list[Row]
    looked_at: int
    next: Place | None
    """Where to go on. A search reads episodes for a moment at a time, so it can have this with a short page."""


class Stretch(NamedTuple):
    """When an episode was at work, in seconds since the epoch."""

    episode: str
    started: float
    ended: float


def page(stored: Trajectories, query: Query, after: Place | None = None) -> Page:
    """An episode whose id is searched for comes first, so that it is found at once however old it is."""
    pattern = search.pattern_for(query.search)
    named = _named_by_search(stored, query)
    rows = [row for episode_id in named if after is None and (row := _row(stored, episode_id))]
    most = _SEARCH_EPISODES if pattern else query.limit
    places = _places(stored, query, after, most + 1)
    deadline = time.monotonic() + _SEARCH_SECONDS
    looked_at = 0
    for _, _, episode_id in places[:most]:
        looked_at += 1
        if episode_id not in named and (row := _row_if_found(stored, episode_id, pattern)):
            rows.append(row)
        if len(rows) >= query.limit or (pattern and time.monotonic() > deadline):
            break
    return Page(rows, looked_at, places[looked_at - 1] if looked_at < len(places) else None)


def count(stored: Trajectories) -> int:
    return sum(row[0] for row in stored.select("SELECT count(*) FROM listing", {}))


def count_filtered(stored: Trajectories, query: Query) -> int:
    """How many episodes pass the query's filters. Its search is left aside, as that would read them all."""
    return sum(row[0] for row in _select_filtered(stored, query, "count(*)"))


def ids_starting_with(stored: Trajectories, start: str) -> list[str]:
    """No more than two from each shard, which is enough to tell whether `start` names one episode."""
    statement = "SELECT id FROM episodes WHERE id >= :start AND id < :start || char(1114111) ORDER BY id LIMIT 2"
    return [row["id"] for row in stored.select(statement, {"start": start})]


def rewards_by_version(stored: Trajectories, task: str) -> list[Row]:
    """A task's mean reward under each version, apart for training and evaluation. A hosted model's version is None."""
    query = """
        SELECT evaluation, version, count(reward), total(reward) FROM listing INDEXED BY by_task
        WHERE task = :task AND status = 'finished' AND reward IS NOT NULL GROUP BY 1, 2
    """
    sums: dict[tuple[int | None, int], tuple[int, float]] = {}
    for evaluation, version, episodes, total in stored.select(query, {"task": task}):
        before = sums.get((version, evaluation), (0, 0))
        sums[version, evaluation] = before[0] + episodes, before[1] + total
    rows = [
        {"version": version, "evaluation": bool(evaluation), "episodes": episodes, "reward": total / episodes}
        for (version, evaluation), (episodes, total) in sums.items()
    ]
    return sorted(rows, key=lambda row: (row["version"] or 0, row["evaluation"]))


def stretches(stored: Trajectories) -> list[Stretch]:
    return [Stretch(*row) for row in stored.select(_STRETCHES, {})]


def _named_by_search(stored: Trajectories, query: Query) -> list[str]:
    """The episodes that pass the filters, and whose id begins with the text of the search."""
    start = query.search.strip().lower()
    if len(start) < SHORT_ID:
        return []
    ids = ids_starting_with(stored, start)
    return [episode_id for episode_id in ids if _select_filtered(stored, query, "id", episode_id)]


def _select_filtered(stored: Trajectories, query: Query, selected: str, episode_id: str | None = None) -> list[Any]:
    """The rows for each shard, status and kind in turn. With `episode_id`, only that episode is considered."""
    rows = []
    best = _index(stored, query)
    for status, evaluation in _parts(query):
        columns, index = (_LIVE, "opened") if status == "open" else (_STORED, best)
        where = " AND ".join(_conditions(query, columns))
        if episode_id is None:
            statement = f"SELECT {selected} FROM listing INDEXED BY by_{index} WHERE {where}"
        else:
            statement = f"SELECT {selected} FROM listing WHERE id = :id AND {where}"
        rows += stored.select(statement, _values(query, status, evaluation) | {"id": episode_id})
    return rows


def _places(stored: Trajectories, query: Query, after: Place | None, limit: int) -> list[Place]:
    """Episodes with nothing to sort by, such as no reward, come last in either direction."""
    places: list[Place] = []
    best = _index(stored, query)
    for missing in (False, True) if after is None or after[0] is not None else (True,):
        # Each status and kind is one stretch of the index, which is in order already.
        for status, evaluation in _parts(query):
            columns, index = (_LIVE, "opened") if status == "open" else (_STORED, best)
            value = columns.get(query.sort, query.sort)
            order = {"opened": ":opened", "id": ":id"}
            order = order if missing else {value: ":value"} | order
            where = [*_conditions(query, columns), f"{value} IS {'' if missing else 'NOT'} NULL"]
            if after is not None:
                where.append(f"({', '.join(order)}) {'>' if query.ascending else '<'} ({', '.join(order.values())})")
            statement = f"""
                SELECT {value}, opened, id FROM listing INDEXED BY by_{index} WHERE {" AND ".join(where)}
                ORDER BY {", ".join(name if query.ascending else f"{name} DESC" for name in order)} LIMIT {limit}
            """
            values = _values(query, status, evaluation) | dict(
                zip(("value", "opened", "id"), after or (), strict=False)
            )
            places += map(tuple, stored.select(statement, values))
        places.sort(
            key=lambda place: ((place[0] is None) == query.ascending, place[0] or 0, place[1:]),
            reverse=not query.ascending,
        )
        if len(places) >= limit or query.sort == "opened":
            break
        after = None
    return places[:limit]


def _index(stored: Trajectories, query: Query) -> str:
    """A shard has no statistics for SQLite to choose by. A few matches are quicker to sort than to come upon."""
    for name in ("group", "task", "version"):
        if getattr(query, name) is not None:
            return name
    if query.sort == "reward" or (query.min_reward, query.max_reward) == (None, None):
        return query.sort
    where = " AND ".join(_conditions(query, _STORED))
    statement = f"SELECT count(*) FROM (SELECT 1 FROM listing INDEXED BY by_reward WHERE {where} LIMIT {_FEW})"
    matches = sum(row[0] for part in _parts(query) for row in stored.select(statement, _values(query, *part)))
    return "reward" if matches < _FEW else query.sort


def _parts(query: Query) -> Iterator[tuple[str, bool]]:
    scored = (query.min_reward, query.max_reward) != (None, None)
    statuses = [query.status] if query.status else ["finished"] if scored else get_args(EpisodeStatus)
    return itertools.product(statuses, (False, True) if query.evaluation is None else [query.evaluation])


def _conditions(query: Query, columns: dict[str, str]) -> list[str]:
    given = (condition for name, condition in _FILTERS.items() if getattr(query, name) is not None)
    return ["status = :status", "evaluation = :evaluation", *(condition.format(**columns) for condition in given)]


def _values(query: Query, status: str, evaluation: bool) -> dict[str, Any]:
    task_glob = _glob_for(query.task_contains or "")
    return msgspec.structs.asdict(query) | {"status": status, "evaluation": evaluation, "task_glob": task_glob}


def _glob_for(part: str) -> str:
    """Matches any text that holds `part`, in any case. SQLite's LIKE knows only the cases of ASCII."""
    glob = ""
    for character in part.strip():
        cases = {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
        glob += f"[{''.join(cases)}]" if len(cases) > 1 or character in "*?[" else character
    return f"*{glob}*"


def _row(stored: Trajectories, episode_id: str) -> Row | None:
    for found in stored.select(_ROW, {"id": episode_id}):
        row: Row = dict(found) | {"evaluation": bool(found["evaluation"])}
        said = schema.decoded(found, ("reply",))["reply"].parts if row.pop("reply") else ()
        return row | {"preview": (row.pop("fault") or (search.as_shown(said[-1]) if said else ""))[:_PREVIEW]}
    return None


def _row_if_found(stored: Trajectories, episode_id: str, pattern: search.Pattern | None) -> Row | None:
    """None if the episode does not hold the pattern, or if retention has just deleted it."""
    if pattern is None:
        return _row(stored, episode_id)
    match = search.first_match(stored, episode_id, pattern)
    if match is None or (row := _row(stored, episode_id)) is None:
        return None
    return row | {"found_in": match.place, "preview": match.excerpt[:_PREVIEW]}
