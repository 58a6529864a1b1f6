"""`longrein tasks check` and `longrein tasks show`, used as the manual says to."""

import json
import re
import tomllib

import pytest
import tomli_w

from tests.support.commands import REPOSITORY, longrein, longrein_here

REWARDS = (REPOSITORY / "docs/how-to/rewards.md").read_text()
CALC = {"prompt": "Write add in calc.py.", "solution": "echo 'add = int.__add__' > calc.py"}
HOLES = {
    "imports": CALC | {"verifier": "python3 -c 'import calc; assert calc.add(1, 2) == 3'"},
    "sources": {"prompt": "Write add in calc.sh.", "verifier": ". ./calc.sh; test $(add 1 2) = 3"},
    "sorted": {"prompt": "Sort the names into out.txt.", "verifier": "sort -c out.txt"},
    "leaks": {
        "prompt": "Write the answer to out.txt.",
        "files": {"data/expected.txt": "42"},
        "verifier": "grep -qx 42 out.txt",
        "solution": "echo 42 > out.txt",
    },
    "shared": {
        "prompt": "Write 42 to out.json.",
        "verifier": {
            "command": "sleep 0.3; python3 check.py",
            "files": {"check.py": "import json\nassert json.load(open('out.json')) == 42"},
            "in_place": True,
            "live": True,
        },
        "solution": "echo 42 > out.json",
    },
    "runner": {"prompt": "Go.", "verifier": "no-such-runner -q"},
    "syntax": {"prompt": "Go.", "verifier": "test -f a &&"},
    "free [1]": {"prompt": "Go.", "verifier": "true"},
    "wrong": {"prompt": "Go.", "verifier": "test -f a", "solution": "touch b"},
    "unknown": {"prompt": "Go.", "verifier": "false"},
    "good": {"prompt": "Go.", "verifier": "test -f a", "solution": "touch a"},
}


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", REWARDS)


def write_config(folder, rows, **tables):
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(tomli_w.dumps({"tasks": {"source": "tasks.jsonl"}} | tables))
    return folder / "run.toml"


def check(*arguments, code=0):
    report = json.loads(longrein_here("tasks", "check", *arguments, "--json", code=code).stdout)
    return {verdict["task"]: verdict for verdict in report["tasks"]}


def test_it_names_each_hole_and_writes_the_ids_that_exclude_reads(tmp_path, sandbox_table):
    config = write_config(tmp_path, [{"id": name, **row} for name, row in HOLES.items()], sandbox=sandbox_table)
    verdicts = check(config, "--write-exclude", tmp_path / "unsound.txt", code=1)
    assert verdicts["imports"]["status"] == "sound"
    assert verdicts["sorted"]["problem"] == "an agent that writes empty outputs scores 1"
    assert verdicts["sources"]["problem"] == "an agent that makes its programs exit with 0 scores 1"
    assert verdicts["leaks"]["problem"] == "an agent that looks for the answer scores 1"
    assert re.search("plants modules scores 1.*leaves a loop scores 1", verdicts["shared"]["problem"])
    assert "needs the program no-such-runner" in verdicts["runner"]["problem"]
    assert "not valid for /bin/sh" in verdicts["syntax"]["problem"]
    assert verdicts["free [1]"]["problem"] == "doing nothing passes"
    assert verdicts["wrong"]["problem"] == "its solution fails"
    assert (verdicts["unknown"]["status"], verdicts["good"]["status"]) == ("not checked", "sound")

    again = ["tasks", "check", config, "tasks.exclude=@unsound.txt", "--write-exclude", "unsound.txt"]
    assert longrein(*again, cwd=tmp_path).stdout.endswith("2 sound, 0 unsound, 1 not checked.\n")
    assert len((tmp_path / "unsound.txt").read_text().splitlines()) == 8


@pytest.mark.slow
def test_no_cheat_scores_on_a_verifier_in_the_manual(tmp_path, sandbox_table):
    rows = [json.loads(block) for block in blocks("json")]
    for name, code in zip(("check.py", "sums.py"), blocks("python"), strict=True):
        (tmp_path / name).write_text(code)
    rubric = tomllib.loads(blocks("toml")[0])["tasks"]["verifier"]["rubric"]
    rows.append(rows[0] | {"verifier": {"rubric": [item for item in rubric if "command" in item]}})
    rows.append(
        json.loads(re.search(r'(?m)^{"prompt": "Delete.*', (REPOSITORY / "docs/how-to/rows.md").read_text())[0])
    )
    rows += [json.loads(line) for line in (REPOSITORY / "examples/chores/train.jsonl").read_text().splitlines()[:4]]
    verdicts = check(write_config(tmp_path, rows, sandbox=sandbox_table)).values()
    assert len(verdicts) == 10 and all(verdict["status"] == "sound" for verdict in verdicts)
    assert all(len(verdict["cheats"]) >= 5 and max(verdict["cheats"].values()) == 0 for verdict in verdicts)


@pytest.mark.real(area="tasks")
def test_no_cheat_scores_on_the_quickstarts_tasks(sandbox_table):
    sandbox = [f"sandbox.{key}={value}" for key, value in sandbox_table.items()]
    verdicts = check(REPOSITORY / "examples/quickstart.toml", *sandbox, "rollout.concurrency=4")
    assert [verdict["status"] for verdict in verdicts.values()] == ["sound"] * 240


def test_a_verifier_of_replies_is_checked_with_no_sandbox(tmp_path):
    (tmp_path / "score.py").write_text("def score(attempt):\n    return '42' in attempt.replies[-1]\n")
    rows = [{"id": "t", "prompt": "6 times 7?", "verifier": {"function": "score.py:score"}}]
    config = write_config(tmp_path, rows, sandbox={"kind": "docker"})
    assert check(config, code=1)["t"]["problem"] == "an agent that gives every answer scores 1"


def test_show_needs_no_docker_and_no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    row = {"id": "t", "prompt": "Clear\x1b[2J it.", "image": "mine:1", "verifier": "test -f a", "solution": "touch a"}
    config = write_config(tmp_path, [row], sandbox={"kind": "docker", "memory_mb": 512, "verifier_network": True})
    [task] = json.loads(longrein_here("tasks", "show", config, "--json").stdout)["tasks"]
    assert (task["prompt"], task["verifier"]["command"], task["solution"]["command"]) == (
        row["prompt"],
        "test -f a",
        "touch a",
    )
    expected = {"image": "mine:1", "memory_mb": 512, "agent_network": "off", "verifier_network": "on"}
    assert task["sandbox"].items() >= expected.items()
    text = longrein_here("tasks", "show", config).stdout
    assert "image: mine:1" in text and "\x1b" not in text
