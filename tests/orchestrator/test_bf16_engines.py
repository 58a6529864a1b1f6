"""Whole runs at a learning rate of 3e-5, where a step moves logprobs by less than bf16's rounding does."""

import os

import pytest

from longrein.cli.reports import audit_text
from longrein.diagnostics.audit import HALF_TOLERANCE, audit
from longrein.runtime.run_folder import RunFolder
from tests.support import bf16_engines, toy
from tests.support.commands import longrein, read_lines


def train(folder, model, *settings, code=0, **options):
    config = toy.write_config(folder, model)
    config.write_text("".join(line for line in config.read_text().splitlines(True) if not line.startswith("eval")))
    common = ["trainer.learning_rate=3e-5", "steps=10", "rollout.max_tokens=16"]
    return longrein("train", config, *common, *settings, code=code, **options), RunFolder(folder / "run")


def bf16(conduct):
    return f"engine.kind={bf16_engines.__file__}:Bf16Engine", f"engine.conduct={conduct}"


@pytest.mark.slow
def test_an_engine_that_ignores_its_updates_is_caught_within_two_steps_and_fails_the_audit(tiny_model, tmp_path):
    rewards_differ = f"tasks.env={bf16_engines.__file__}:Length"  # So the first step is sure to move the weights.
    done, run = train(tmp_path, tiny_model, rewards_differ, *bf16("ignoring"), code=1)
    assert "did not take version" in done.stderr and run.record().engine_dtypes == ("bfloat16",)
    assert all(line["step"] <= 2 for line in read_lines(run.metrics))
    report = audit(run.policy(), 8)
    assert report.rescored_versions == [0]  # It sampled nothing under a wrong number.
    assert ["did not take version" in problem for problem in report.problems] == [True]


@pytest.mark.slow
def test_one_that_forges_its_checksums_too_fails_the_audit_by_its_logprobs(tiny_model, tmp_path):
    report = audit(train(tmp_path, tiny_model, *bf16("forging"))[1].policy(), 320)
    print(audit_text(report))
    assert report.max_logprob_difference < HALF_TOLERANCE
    assert any("fit the oldest that is kept better" in problem for problem in report.problems)


@pytest.mark.slow
def test_an_honest_one_passes_and_the_audit_says_what_it_could_not_tell_apart(tiny_model, tmp_path):
    report = audit(train(tmp_path, tiny_model, *bf16("honest"))[1].policy(), 320)
    print(audit_text(report))
    assert report.passed and report.mean_logprob_difference > 1e-3
    assert len(report.compared_versions) > 5 and "Too close to tell apart" in audit_text(report)


@pytest.mark.real(area="loop")
def test_an_honest_one_passes_on_a_trained_model(smol, tmp_path):
    """Its noise is far larger than a random model's. Replies are scored by their length, so that each step moves it."""
    tasks = f"tasks.env={bf16_engines.__file__}:Length"
    small = ["steps=3", "rollout.groups_per_step=1", "rollout.max_staleness=0"]
    report = audit(train(tmp_path, smol, *bf16("honest"), tasks, *small)[1].policy(), 64)
    print(audit_text(report))
    assert report.compared_versions == [0, 1, 2] and report.passed


@pytest.mark.real(area="loop")
@pytest.mark.parametrize("conduct", ["honest", "ignoring"])
def test_stock_sglang_in_bf16(tiny_model, sglang_env, offline, tmp_path, conduct):
    """The one that ignores its updates finds its first model's files wherever it looks for weights."""
    offline()
    (tmp_path / "sitecustomize.py").write_text(IGNORING_SGLANG.format(model=str(tiny_model)))
    env = os.environ | sglang_env
    settings = ["engine.kind=sglang", "engine.args=['--dtype', 'bfloat16']", "steps=3", "rollout.max_tokens=4"]
    if conduct == "ignoring":
        settings.append(f"engine.env.PYTHONPATH={tmp_path}")
    done, run = train(tmp_path, tiny_model, *settings, code=int(conduct == "ignoring"), env=env)
    print(done.stdout, done.stderr, audit_text(report := audit(run.policy(), 64)))
    assert run.record().engine_dtypes == ("bfloat16",) and "only its first update" not in done.stderr
    assert report.passed == (conduct == "honest") == ("did not take version 1" not in done.stderr)


IGNORING_SGLANG = """
import glob
real_glob = glob.glob
glob.glob = lambda pattern, **options: real_glob(
    {model!r} + "/*.safetensors" if str(pattern).endswith("*.safetensors") else pattern, **options
)
"""
