"""Config fields say by annotation what identifies a run, what leaves a score alone, and what is a time-out."""

import pytest

from longrein.config.base import Mark
from longrein.config.fields import identity_keys, keys_marked, settings_in
from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig

RUN = {
    "run_dir": "run",
    "model": "model",
    "tasks": {"source": "train.jsonl", "verifier": "true"},
    "eval": {"tasks": {"source": "eval.jsonl"}},
    "harness": {"kind": "openhands"},
    "sandbox": {"kind": "docker"},
    "engine": {"kind": "sglang"},
}
POLICIES = RUN | {"policies": {"a": {}, "b": {"frozen": True}}}
PLUGIN = """
import longrein


class Patient(longrein.Callback):
    patience: longrein.Timeout[float] = 50_000
    poll_timeout: float = 90_000


class MorePatient(Patient):
    patience: float = 60_000
"""


def config_of(table, *overrides):
    return load_config(table, overrides, RunConfig)


def test_only_some_keys_identify_a_run():
    identity = identity_keys(config_of(RUN))
    fixed = ["seed", "tasks.kind", "tasks.source", "sampler.kind", "harness.kind", "trainer.lora.rank"]
    free = ["steps", "tasks.limit", "eval.tasks.source", "eval.tasks.kind", "sandbox.kind", "trainer.learning_rate"]
    assert [key for key in fixed + free if key in identity] == fixed


def test_a_policys_keys_identify_a_run_too():
    identity = identity_keys(config_of(POLICIES))
    fixed = ["policies.a.frozen", "policies.b.adapter", "policies.a.trainer.lora.rank"]
    free = ["policies.a.trainer.learning_rate", "policies.b.engine.replicas"]
    assert [key for key in fixed + free if key in identity] == fixed


def test_a_setting_bears_on_scores_unless_it_says_otherwise():
    neutral = keys_marked(config_of(POLICIES), Mark.SCORE_NEUTRAL)
    pace = ["rollout.concurrency", "rollout.prepare_ahead", "rollout.retries", "sandbox.starts", "sandbox.images_gb"]
    pace += ["gateway.port", "engine.silence_timeout", "stall_timeout", "telemetry.wandb", "trainer.learning_rate"]
    pace += ["policies.a.trainer.learning_rate", "policies.b.engine.silence_timeout"]
    scoring = ["seed", "history", "rollout.timeout", "sandbox.memory_mb", "harness.version", "eval.temperature"]
    assert [key for key in pace + scoring if key in neutral] == pace


def test_the_settings_that_reach_agents_or_command_lines_are_marked():
    config = config_of(RUN)
    assert keys_marked(config, Mark.REACHES_AGENTS).keys == {"harness", "tasks", "eval", "sandbox"}
    assert keys_marked(config, Mark.ON_COMMAND_LINE).keys >= {"harness.args", "engine.args", "tasks.verifier.command"}


def test_each_built_in_setting_that_is_called_a_time_out_is_marked_as_one():
    sources = [{"kind": "swebench", "source": "a/b"}, {"kind": "kernelbench", "source": "a/b"}, RUN["tasks"]]
    config = config_of(RUN | {"tasks": {"kind": "mix", "sources": sources}, "cluster": {"storage": "/shared"}})
    timeouts = [setting for setting in settings_in(config) if setting.key.endswith("timeout")]
    assert len(timeouts) >= 10
    assert [setting.key for setting in timeouts if Mark.TIMEOUT not in setting.marks] == ["stall_timeout"]


@pytest.mark.parametrize(("name", "seconds"), [("Patient", 100_000), ("MorePatient", 120_000)])
def test_a_plugins_time_out_counts_by_its_type_and_not_by_its_name(tmp_path, name, seconds):
    (tmp_path / "mine.py").write_text(PLUGIN)
    config = config_of(RUN | {"callbacks": [{"kind": f"{tmp_path}/mine.py:{name}"}]})
    assert config.stall_seconds == seconds


def test_a_time_out_in_a_mix_counts_and_one_in_a_harnesss_own_settings_does_not():
    mix = {"kind": "mix", "sources": [{"kind": "swebench", "source": "a/b", "timeout": 30_000}]}
    assert config_of(RUN | {"tasks": mix}, "harness.config.request_timeout=900000").stall_seconds == 60_000
