"""The loop's settings for staleness, caches and shared devices, on a tiny random model."""

import asyncio
import json

import pytest

from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.support.commands import longrein, read_lines
from tests.support.tiny_run import write_config
from tests.support.toy import ask_once

pytestmark = pytest.mark.slow


async def stuck_on_one_task(task, base_url):
    await ask_once(task, base_url)
    await asyncio.sleep(3600 if task.prompt == "train 0" else 0)


def test_dropping_leaves_a_stuck_group_behind_on_two_engines_that_keep_their_caches(tiny_model, tmp_path):
    settings = [f'harness={{kind="{__file__}:stuck_on_one_task"}}', "rollout.on_stale=drop", "rollout.concurrency=16"]
    settings += ["engine.replicas=2", "engine.kv=keep", "trainer.snapshot_every=2", "trainer.keep_snapshots=2"]
    longrein("train", write_config(tmp_path, tiny_model), "steps=8", *settings, timeout=400)
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    dropping = [line for line in lines if line["train/dropped_stale"]]
    assert dropping and all(line["time/dropped_max"] > 0 for line in dropping)
    assert all(line["train/staleness_max"] <= 1 and line["engine/serving"] == 2 for line in lines)
    assert not any(line["train/faults"] for line in lines)
    with Trajectories.in_folder(tmp_path / "run/trajectories") as stored:
        assert {episode.status for episode in stored.episodes()} == {"finished", "failed"}
    assert json.loads((tmp_path / "run/run.json").read_text())["kv_kept"]
    assert WeightStore(tmp_path / "run/weights").kept() == {6, 7, 8}
    longrein("audit", tmp_path / "run")
