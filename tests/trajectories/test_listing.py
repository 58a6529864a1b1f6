import itertools
import random
from contextlib import ExitStack

import pytest

from longrein.trajectories import listing
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome

FILTERS = [
    ({}, lambda e: True),
    ({"task": "t1"}, lambda e: e.settings.task == "t1"),
    ({"task_contains": " T1"}, lambda e: e.settings.task == "t1"),
    ({"group": "g2", "evaluation": False}, lambda e: e.settings.group == "g2" and not e.settings.evaluation),
    ({"status": "failed"}, lambda e: e.status == "failed"),
    ({"min_reward": 0.5}, lambda e: (e.outcome.reward or 0) >= 0.5),
    ({"search": "100% [é"}, lambda e: "É" in e.outcome.logs.get("verifier", "")),
]
VALUES = {
    "opened": lambda e: e.opened,
    "reward": lambda e: e.outcome.reward,
    "seconds": lambda e: e.ended and e.ended - e.opened,
}


def draw_episode(draw):
    opened = draw.randrange(1, 20)
    status = draw.choice(["open", "closed", "failed", "finished", "finished"])
    settings = EpisodeSettings(f"t{draw.randrange(3)}", f"g{draw.randrange(4)}", draw.random() < 0.3)
    logs = {"verifier": draw.choice(["100% [É]", "1000 e"])}
    outcome = Outcome(draw.choice([0.0, 0.5, 1.0]), logs=logs) if status == "finished" else Outcome()
    ended = opened + draw.randrange(3) if status in ("failed", "finished") else None
    return EpisodeRecord(draw.randbytes(8).hex(), opened, settings, status, outcome, ended)


@pytest.mark.parametrize(("filters", "holds"), FILTERS)
async def test_pages_over_several_shards_give_each_match_once_and_in_order(tmp_path, filters, holds):
    draw = random.Random(0)
    episodes = [draw_episode(draw) for _ in range(120)]
    with ExitStack() as stack:
        shards = [stack.enter_context(TrajectoryWriter(tmp_path / f"{n}.sqlite")) for n in range(3)]
        for episode in episodes:
            shard = draw.choice(shards)
            await shard.add_episode(EpisodeRecord(episode.id, episode.opened, episode.settings), None)
            await shard.update_episode(episode)
        stored = stack.enter_context(Trajectories.in_folder(tmp_path))
        for (sort, value), ascending in itertools.product(VALUES.items(), (False, True)):
            query = listing.Query(sort=sort, ascending=ascending, limit=7, **filters)
            pages = [listing.page(stored, query)]
            while pages[-1].next:
                pages.append(listing.page(stored, query, pages[-1].next))
            ordered = sorted(
                filter(holds, episodes), key=lambda e: (value(e) or 0, e.opened, e.id), reverse=not ascending
            )
            expected = [e.id for e in sorted(ordered, key=lambda e: value(e) is None)]
            assert expected and [row["id"] for page in pages for row in page.episodes] == expected
        if "search" not in filters:
            assert listing.count_filtered(stored, listing.Query(**filters)) == len(expected)


async def test_a_part_of_a_tasks_id_is_plain_text_in_any_case(tmp_path):
    tasks = ["Été[1]", "été1", "a*b", "a?b", "a^b]", "axb"]
    with TrajectoryWriter(tmp_path / "0.sqlite") as shard:
        for number, task in enumerate(tasks):
            await shard.add_episode(EpisodeRecord(f"{number:016x}", number, EpisodeSettings(task)), None)
        with Trajectories.in_folder(tmp_path) as stored:
            for part in ("ÉTÉ", "é[1]", "*", "?", "^", "]", "a"):
                rows = listing.page(stored, listing.Query(task_contains=part, ascending=True)).episodes
                assert [row["task"] for row in rows] == [task for task in tasks if part.lower() in task.lower()]
