"""A mistake gets one message, before any long work, and leaves nothing behind."""

import os

import pytest

from longrein.runtime.http import listen
from tests.support.commands import longrein, longrein_here
from tests.support.tiny_run import write_config


@pytest.fixture
def config(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path, tiny_model)


def refusal(*arguments):
    done = longrein_here(*arguments, code=1)
    assert done.stdout == "" and done.stderr.count("Error: ") == 1
    return done.stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.learning_rat=1", "trainer: unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("rollout.group_size=1", "rollout.group_size"),
        ("steps", "Write key=value"),
        ("sandbox.kind=dokcer", "Did you mean 'docker'?"),
        ("model=./absent", "The model folder ./absent does not exist"),
        ("tasks.source=absent.jsonl", "absent.jsonl: No such file"),
        ("eval.tasks.source=train.jsonl", "eval.allow_overlap"),
        ('engine={kind="sglang", program="absent"}', "engine.program"),
        ("online={}", "either [tasks] or [online]"),
        ('harness.side_calls=[{sytem="title"}]', "Did you mean 'system'?"),
        ("harness.side_model=openai/other", "no side_calls rules"),
        ('harness={kind="judge.py:letters"}', "or an `async def` function"),
        ("sandbox.kind=docker", "No Docker daemon answers"),
        ("sandbox.workdir=/usr/absent/work", "The sandbox could not start"),
    ],
)
def test_a_bad_setting(config, tmp_path, monkeypatch, override, words):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert words in refusal("train", config, override)
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_nowhere(config, tmp_path):
    done = longrein("train", config, "model=nobody/nothing", code=1, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "neither a folder here nor" in done.stderr and done.stderr.count("Error: ") == 1 and done.stdout == ""
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("{}", "train.jsonl, line 7: prompt: this key is required"),
        ('{"prompt": "x"}', "'train:7' needs a \"verifier\""),
    ],
)
def test_a_broken_task_row(config, tmp_path, row, words):
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write(row + "\n")
    assert words in refusal("train", config)


def test_a_port_in_use(config, tiny_model, tmp_path):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal("train", config, f"gateway.port={port}")
        assert f"Port {port} is in use" in refusal("serve", "--model", tiny_model, "--port", port)
    assert not list(tmp_path.glob("run*"))


def test_a_folder_with_someone_elses_files_is_not_overwritten(config, tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/mine").write_text("kept")
    assert "would overwrite its model" in refusal("train", config)
    assert (tmp_path / "run/model/mine").read_text() == "kept"


@pytest.mark.parametrize("command", ["audit", "export"])
def test_a_folder_that_is_no_run(command, tmp_path):
    assert "is not a run folder" in refusal(command, tmp_path)


def test_an_engine_host_that_others_can_reach_needs_a_key(tiny_model):
    assert "LONGREIN_ENGINE_KEY" in refusal("engine", "--model", tiny_model, "--host", "0.0.0.0", "--port", 0)
