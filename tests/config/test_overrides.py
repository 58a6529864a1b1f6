"""A field's type decides how its `key=value` is read."""

import pytest

from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.types.errors import LongreinError

PLUGIN = """
from pathlib import Path
from typing import Literal

import pydantic

import longrein


class MySampler(longrein.Sampler):
    label: str = ""
    size: Literal["1", "2"] = "1"
    token: pydantic.SecretStr | None = None
    folder: Path | None = None
    count: int = 0
    either: int | str = 0

    def next(self, tasks, state):
        return tasks[0]
"""


def table_with(*overrides):
    return load_config({"run_dir": "run", "model": "model"}, overrides, RunConfig).as_table()


def value_at(table, key):
    for name in key.split("."):
        table = table[name]
    return table


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model=1.10", "1.10"),
        ('model="1.10"', "1.10"),
        ("harness.version=1.10", "1.10"),
        ("telemetry.name=2026-01-02", "2026-01-02"),
        ("tasks.split=007", "007"),
        ("tasks.split=1e3", "1e3"),
        ("tasks.verifier.command=true", "true"),
        ("trainer.env.DEBUG=1", "1"),
        ("engine.env.DEVICES=[0, 1]", "[0, 1]"),
        ("engine.url=['http://a.invalid', 'http://b.invalid']", ["http://a.invalid", "http://b.invalid"]),
        ("trainer.learning_rate=1.10", 1.1),
        ("chat_template_kwargs.enable_thinking=false", False),
        ("harness.config.limit=3", 3),
    ],
)
def test_text_fields_keep_what_was_typed_and_others_read_toml(override, expected):
    table = table_with("harness.kind=codex", "tasks.source=tasks.jsonl", override)
    value = value_at(table, override.partition("=")[0])
    assert (value, type(value)) == (expected, type(expected))


def test_a_policys_fields_are_read_by_their_types():
    table = table_with("policies.a.model=3", "policies.a.frozen=true", "policies.b.model=4")
    assert (table["policies"]["a"]["model"], table["policies"]["a"]["frozen"]) == ("3", True)


def test_a_plugins_fields_are_read_by_their_types_although_its_kind_comes_last(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    values = ["label=1.10", "size=2", "token=123456", "folder=2026", "count=3", "either=4"]
    overrides = [f"sampler.{value}" for value in values]
    sampler = table_with(*overrides, f"sampler.kind={tmp_path}/mine.py:MySampler")["sampler"]
    del sampler["kind"]
    assert sampler == {"label": "1.10", "size": "2", "token": "123456", "folder": "2026", "count": 3, "either": 4}


def test_a_later_override_wins_and_the_callers_dict_is_left_alone():
    source = {"run_dir": "run", "model": "model", "telemetry": {"name": "given"}}
    config = load_config(source, ["telemetry.name=1", "telemetry={port=80}"], RunConfig)
    assert (config.telemetry.name, config.telemetry.port) == (None, 80)
    assert source["telemetry"] == {"name": "given"}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("steps", "is not an override"),
        ("model.name=1", "model is not a table"),
        ("trainer.learning_rat=1", "Did you mean 'learning_rate'"),
        ("steps=many", "steps: Input should be a valid integer"),
    ],
)
def test_a_bad_override_is_named(override, words):
    with pytest.raises(LongreinError, match=words):
        table_with(override)
