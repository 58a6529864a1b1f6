"""Which checkpoints are kept, and which is the best."""

import shutil

from longrein.orchestrator.callbacks import EarlyStop, Training
from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints, point_to
from longrein.orchestrator.control import RunControl
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import best_step

LINES = [
    {"step": 1, "eval/reward": 0.9, "eval/fingerprint": 7},
    {"step": 2, "eval/reward": 0.8, "eval/fingerprint": 7},
    {"step": 3, "eval/reward": 0.2, "eval/fingerprint": 8},
    {"step": 4, "eval/reward": 0.3, "eval/fingerprint": 8},
    {"step": 5, "eval/reward": 0.1, "eval/fingerprint": 8},
]
"""The held-out tasks became harder after step 2."""


async def test_the_best_of_each_held_out_setup_is_kept(tmp_path):
    checkpoints = Checkpoints(RunFolder(tmp_path))
    for step in range(1, 6):
        await checkpoints.begin(Checkpoint(step=step))
        await checkpoints.commit(Checkpoint(step=step))
    await checkpoints.prune(1, LINES)
    assert sorted(int(path.name) for path in tmp_path.glob("checkpoints/*")) == [1, 4, 5]
    assert best_step(LINES) == 4


def test_early_stopping_ignores_scores_on_other_tasks(tmp_path):
    def stops(patience):
        control = RunControl()
        training = Training(tmp_path, steps=9, step=5, history=LINES[:-1], metrics=LINES[-1], _control=control)
        EarlyStop(patience=patience).on_evaluation(training)
        return control.stop_requested

    assert stops(1) and not stops(2)


async def test_a_copy_of_a_run_does_not_prune_the_originals_storage(tmp_path):
    original = Checkpoints(RunFolder(tmp_path / "original"))
    for step in (1, 2):
        (stored := tmp_path / f"storage/{step}").mkdir(parents=True)
        point_to(await original.begin(Checkpoint(step=step)), str(stored))
        await original.commit(Checkpoint(step=step))
    await Checkpoints(RunFolder(shutil.copytree(tmp_path / "original", tmp_path / "copy"))).prune(1, [])
    assert [path.name for path in tmp_path.glob("copy/checkpoints/*")] == ["000002"] and (
        tmp_path / "storage/1"
    ).exists()
    await original.prune(1, [])
    assert [path.name for path in (tmp_path / "storage").iterdir()] == ["2"]
