"""The three ways to bring a harness, used as the guide says to."""

import json
import os
import re
import subprocess
import sys

import pytest
from uv import find_uv_bin

from longrein.trajectories.reader import Trajectories
from tests.support.commands import REPOSITORY, longrein, longrein_here
from tests.support.tiny_run import write_config

GUIDE = (REPOSITORY / "docs/how-to/own-harness.md").read_text()
BUBBLEWRAP = "sandbox.kind=bubblewrap"
AGENT = (REPOSITORY / "tests/support/agent.py").read_text()


def example(first_line):
    [code] = re.findall(rf"(?s)```\w+\n({re.escape(first_line)}\n.*?)```", GUIDE)
    return code


def check(*arguments, code=0):
    return json.loads(longrein_here("harness", "check", *arguments, "--json", code=code).stdout)


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)


def test_the_guides_table_runs(tmp_path, agent):
    code = example("# harness.toml")
    (tmp_path / "harness.toml").write_text(code)
    report = check(tmp_path / "harness.toml", BUBBLEWRAP)
    assert len(code.splitlines()) <= 10
    assert report["tool_ran"]
    assert report["routes"]["/v1/chat/completions"] > 1


def test_a_package_adds_the_guides_class_by_entry_point(tmp_path, agent):
    package = tmp_path / "package"
    site = tmp_path / "site"
    code = example("# my_harness.py")
    package.mkdir()
    (package / "my_harness.py").write_text(code)
    project = '[project]\nname = "my-harness"\nversion = "1"\n'
    (package / "pyproject.toml").write_text(project + example("# pyproject.toml"))
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--target", site, "--no-deps", package]
    subprocess.run([find_uv_bin(), *install], check=True)
    env = os.environ | {"PYTHONPATH": str(site)}
    listed = json.loads(longrein("harness", "list", "--json", env=env).stdout)
    assert {entry["name"]: entry["package"] for entry in listed}.items() >= {
        "mine": "my-harness",
        "codex": "longrein",
    }.items()
    assert len(code.splitlines()) <= 10
    checked = longrein(
        "harness", "check", "mine", "harness.script=agent.py", BUBBLEWRAP, "--json", env=env, cwd=tmp_path
    )
    assert json.loads(checked.stdout)["tool_ran"]


@pytest.mark.slow
def test_the_guides_function_trains_with_no_sandbox_and_no_verifier(tiny_model, tmp_path):
    config = write_config(tmp_path, tiny_model)
    code = example("# solve.py")
    (tmp_path / "solve.py").write_text(code)
    (tmp_path / "train.jsonl").write_text('{"prompt": "Say e.", "metadata": {"answer": "e"}}\n')
    text = re.sub(r"(?s)\[eval.tasks\].*\[engine\]", '[harness]\nkind = "solve.py:solve"\n[engine]', config.read_text())
    config.write_text(text)
    longrein("train", config, "steps=1", "rollout.max_tokens=8", "rollout.group_size=8")
    with Trajectories.in_folder(tmp_path / "run/trajectories") as stored:
        scored = [(e.outcome.reward, stored.tree(e.id).turns[0].reply.text) for e in stored.episodes()]
    assert len(code.splitlines()) <= 10
    assert len(scored) == 16
    assert all(reward == ("e" in text) for reward, text in scored)


def test_a_check_fails_and_shows_why_when_the_harness_does_not_act(tmp_path, agent):
    (tmp_path / "harness.toml").write_text(example("# harness.toml"))
    printed = longrein_here("harness", "check", tmp_path / "harness.toml", BUBBLEWRAP, "--reply", "No.", code=1).stdout
    assert "NOT carried out" in printed and "--reply" in printed
    deaf = check(
        tmp_path / "harness.toml", BUBBLEWRAP, 'harness.command=["{python}", "{files}/agent.py", "{task}"]', code=1
    )
    assert deaf["problems"] == ["The task's prompt is in none of its requests."]
    broken = check("command", 'harness.command=["sh", "-c", "echo no such flag >&2; exit 2"]', BUBBLEWRAP, code=1)
    assert "exited with code 2" in broken["problems"][0] and broken["logs"]["stderr"] == "no such flag\n"


def test_a_table_gives_input_and_files_and_keeps_logs(tmp_path, agent):
    (tmp_path / "harness.toml").write_text("""[harness]
command = ["sh", "-c", 'cat - {files}/settings > /tmp/own.log; "$@"', "sh", "{python}", "{files}/agent.py", "{prompt}"]
files = ["agent.py"]
stdin = "{prompt}\\n"
write.settings = "{context_window} {max_tokens}"
logs = ["/tmp/*.log"]
""")
    logs = check(tmp_path / "harness.toml", BUBBLEWRAP)["logs"]
    assert logs["/tmp/own.log"] == "Write the word hello into checked.txt.\n1048576 32000"
