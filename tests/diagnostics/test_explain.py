"""The reasoning alone. test_explain_slowed_runs.py tries it on whole runs."""

import json

import pytest
import tomli_w

from longrein.config.loading import load_config
from longrein.diagnostics.explain import explain
from longrein.orchestrator.config import RunConfig
from longrein.runtime.run_folder import PolicyFolder, RunFolder, RunRecord
from longrein.telemetry.metrics import MetricsFile
from tests.support.commands import longrein

HEALTHY = {
    "train/updates": 1,
    "train/groups": 8,
    "train/groups_with_signal": 7,
    "train/episodes": 64,
    "train/reward": 0.5,
    "train/logprob_gap": 0.004,
    "train/branches": 1,
    "train/truncated": 0.02,
    "time/step": 100,
    "time/wait": 70,
    "time/train": 29,
    "time/publish": 1,
    "throughput/episodes": 0.64,
    "time/sandbox": 50,
    "time/generation": 5,
    "time/tools": 4,
    "time/grading": 3,
}
TWO = {"time/wait": 1, "policy/a/time/train": 9, "policy/b/time/train": 29}
TWO |= {"policy/a/train/updates": 1, "policy/b/train/updates": 1}


def run_with(folder, changes, *overrides, steps=9):
    run = RunFolder(folder)
    record = RunRecord(command="train", model="model", chat_template="", history="sent")
    run.write_record(record)
    run.config.write_text('run_dir = "."\nmodel = "model"')
    config = load_config(run.config, overrides, RunConfig)
    run.config.write_text(tomli_w.dumps(config.as_table()))
    for name in config.policies or ():
        PolicyFolder(run=run, id=name, named=True).write_record(record)
    for step in range(1, steps + 1):
        MetricsFile(run.metrics).append(step, HEALTHY | (changes(step) if callable(changes) else changes))
    return run


@pytest.mark.parametrize(
    ("changes", "settings", "stage", "first"),
    [
        ({"time/sandbox_late": 40}, [], "sandboxes", "sandbox.starts=32 rollout.prepare_ahead=128"),
        ({}, [], "engine", "rollout.concurrency=128"),
        ({"time/generation": 45}, [], "engine", "engine.replicas=2"),
        ({"time/grading": 40}, [], "verifier", "rollout.concurrency=128"),
        ({"time/tools": 40}, ["rollout.concurrency=128"], "tools", "rollout.max_staleness=3 rollout.concurrency=256"),
        ({"time/wait": 1}, [], "trainer", "trainer.ranks=2"),
        ({"time/wait": 1, "train/computed_ratio": 4}, [], "trainer", "trainer.micro_batch_tokens=16384"),
        ({"time/wait": 25}, ["rollout.max_staleness=0"], "trainer", "trainer.ranks=2"),
        ({"time/update": 60}, [], "weights", "rollout.max_staleness=3 rollout.concurrency=256"),
        ({"time/cleanup": 40}, [], "sandboxes", "rollout.concurrency=128"),
        ({"time/generation": 45}, ["engine.env.CUDA_VISIBLE_DEVICES=1"], "engine", ""),
        (
            lambda step: {"time/wait": 900, "time/start": 9} if step == 5 else {"time/wait": 1},
            [],
            "trainer",
            "trainer.ranks=2",
        ),
        (TWO, ["policies.a.trainer.ranks=2", "policies.b.trainer.ranks=4"], "trainer", "policies.b.trainer.ranks=8"),
        ({"time/wait": 19, "time/train": 65, "time/eval": 14}, [], "trainer", "trainer.ranks=2"),
        ({"time/wait": 1, "time/publish": 60}, [], "publishing", ""),
        ({"time/checkpoint": 200}, [], "checkpoints", "trainer.checkpoint_every=40"),
        ({"time/eval": 200}, ["eval.every=2"], "evaluation", "eval.every=8"),
        ({"time/eval": 200}, [], "engine", "rollout.concurrency=128"),
        ({"system/cpu_share": 0.98}, [], "engine", ""),
        ({}, ["online={}"], "agents", ""),
    ],
)
def test_it_names_the_stage_and_its_advice_is_a_valid_config(tmp_path, changes, settings, stage, first):
    found = explain(run := run_with(tmp_path, changes, *settings), 20)
    assert (found.stage, " ".join(found.advice[0].overrides), found.warnings) == (stage, first, [])
    for advice in filter(lambda advice: advice.overrides, found.advice):
        assert load_config(run.config, advice.overrides, RunConfig) != load_config(run.config, [], RunConfig)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"train/groups_with_signal": 2}, "equal_rewards", "75%"),
        ({"train/dropped_equal": 20}, "equal_rewards", "75%"),
        ({"train/truncated": 0.3}, "truncation", "30%"),
        ({"train/hit_limit": 0.4}, "limits", "40%"),
        (lambda step: {"train/logprob_gap": 0.004 * step}, "logprob_gap", "from 0.010 to 0.034"),
        ({"train/dropped_stale": 1}, "dropped_long", "8 groups"),
        ({"train/branches": 6}, "branching", "6.0 sequences"),
        ({"train/faults": 9, "faults/sandbox": 8, "faults/model": 1}, "faults", "64 of them in the stage 'sandbox'"),
    ],
)
def test_it_flags_trouble_with_learning(tmp_path, changes, kind, words):
    [warning] = explain(run_with(tmp_path, changes), 20).warnings
    assert warning.kind == kind and words in warning.finding


def test_a_lesser_wait_gets_its_advice_second_with_the_most_that_it_can_save(tmp_path):
    advice = explain(run_with(tmp_path, {"time/wait": 19, "time/train": 80}), 20).advice
    assert [each.overrides for each in advice[:3]] == [["trainer.ranks=2"], [], ["rollout.concurrency=128"]]
    assert "up to 19%" in advice[1].text


@pytest.mark.parametrize("changes", [{"time/wait": 1}, {"time/generation": 45}])
def test_it_adds_no_ranks_or_engines_to_cpus_that_are_full(tmp_path, changes):
    advice = explain(run_with(tmp_path, changes | {"system/cpu_share": 0.85}), 20).advice
    assert "85% busy" in advice[0].text
    assert not {"trainer.ranks=2", "engine.replicas=2"} & {override for each in advice for override in each.overrides}


def test_only_the_latest_steps_count(tmp_path):
    run = run_with(tmp_path, lambda step: {"time/wait": 0} if step > 6 else {})
    assert (explain(run, 20).stage, explain(run, 3).stage) == ("engine", "trainer")


def test_the_json_report_keeps_its_keys(tmp_path):
    report = json.loads(longrein("explain", run_with(tmp_path, {"train/truncated": 0.3}).path, "--json").stdout)
    assert list(report) == ["first_step", "last_step", "step_seconds", "episode_seconds", "stage", "advice", "trouble"]
    assert report["advice"][0]["overrides"] == ["rollout.concurrency=128"]
    assert [warning["kind"] for warning in report["trouble"]] == ["truncation"]


def test_a_run_with_no_step_points_to_status(tmp_path):
    assert "longrein status" in longrein("explain", run_with(tmp_path, {}, steps=0).path, code=1).stderr
