"""Checkpoints whose tensors are in a cluster's storage."""

import shutil

from longrein.runs.checkpoints import Checkpoint, Checkpoints, point_to


async def test_a_copy_of_a_run_does_not_prune_the_originals_storage(tmp_path):
    original = Checkpoints(tmp_path / "original")
    for step in (1, 2):
        (stored := tmp_path / f"storage/{step}").mkdir(parents=True)
        point_to(await original.begin(Checkpoint(step)), str(stored))
        original.commit(Checkpoint(step))
    await Checkpoints(shutil.copytree(tmp_path / "original", tmp_path / "copy")).prune(1, [])
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["000002"] and (tmp_path / "storage/1").exists()
    await original.prune(1, [])
    assert [path.name for path in (tmp_path / "storage").iterdir()] == ["2"]
