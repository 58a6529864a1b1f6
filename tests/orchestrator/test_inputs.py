"""What counts as a change to the things that a score depends on."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from longrein import Task
from longrein.config.loading import load_config
from longrein.config.plugins import load_file
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.digests import Digester
from longrein.orchestrator.inputs.record import changes, inputs_of
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.task_sets import tasks_of

FILES = {
    "run.toml": """
run_dir = "run"
model = "model"
harness.kind = "agent.py:agent"

[eval.tasks]
kind = "mix"
sources = [
  { source = "rows.jsonl" },
  { kind = "harbor", source = "harbor" },
  { kind = "env", env = "game.py:Game", seeds = 2 },
  { kind = "suite.py:Own", source = "own" },
]
""",
    "rows.jsonl": "\n".join(
        json.dumps({"id": name, "prompt": name, "verifier": verifier})
        for name, verifier in {
            "command": {"command": "sh check.sh", "files": {"check.sh": "exit 0 # OLD"}},
            "function": {"rubric": [{"function": "check.py:score"}]},
        }.items()
    ),
    "check.py": """
import json
import sys
from pathlib import Path

def score(attempt):  # OLD
    sys.path.insert(0, str(Path(__file__).parent))
    from graders.exact import matches
    Path(__file__).with_name("grading.log").write_text("graded")
    return matches(attempt, json.loads(Path(__file__).with_name("answers.json").read_text()))
""",
    "answers.json": '["OLD"]',
    "grading.log": "OLD",
    "graders/__init__.py": "",
    "graders/exact.py": "from .spelling import matches  # OLD",
    "graders/spelling.py": "def matches(attempt, answers): ...  # OLD",
    "graders/unused.py": "# OLD",
    "harbor/one/task.toml": '[environment]\ndocker_image = "debian"',
    "harbor/one/instruction.md": "Do it.",
    "harbor/one/tests/test.sh": "echo 1 > /logs/verifier/reward.txt # OLD",
    "harbor/one/tests/data/expected.txt": "OLD",
    "harbor/two/task.toml": "",
    "harbor/two/instruction.md": "Do it.",
    "harbor/two/environment/Dockerfile": "FROM debian # OLD",
    "harbor/two/tests/test.sh": "true",
    "game.py": """
class Game:  # OLD
    def __init__(self, seed):
        import rules
    def reset(self): ...
""",
    "rules.py": "# OLD",
    "suite.py": """
import re
import threading
import longrein

class Checker:
    def __init__(self):
        self.words = {"one", "two", "three", "four"}
        self.pattern = re.compile("a+")
        self.lock = threading.Lock()
        self.marker = object()
        self.itself = self
    async def score(self, attempt): ...  # OLD

class Own(longrein.TaskSuite):
    source: longrein.ConfigPath
    def load(self):
        return [longrein.Task("own", "Do it.", Checker())]
""",
    "own/key.txt": "OLD",
    "agent.py": "async def agent(task, base_url):\n    import prompts  # OLD",
    "prompts.py": "# OLD",
    "notes.md": "OLD",
}


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def inputs(project, *overrides):
    load_file.cache_clear()
    config = load_config(project / "run.toml", overrides, RunConfig)
    return inputs_of(config, *tasks_of(config))


def edit(path):
    path.write_text(path.read_text().replace("OLD", "NEW"))


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("rows.jsonl", "rows.jsonl have changed: 1 edited (command)"),
        ("check.py", "check.py"),
        ("answers.json", "answers.json"),
        ("graders/exact.py", "exact.py"),
        ("graders/spelling.py", "spelling.py"),
        ("harbor/one/tests/test.sh", "1 edited (one)"),
        ("harbor/one/tests/data/expected.txt", "1 edited (one)"),
        ("harbor/two/environment/Dockerfile", "1 edited (two)"),
        ("game.py", "game.py"),
        ("rules.py", "rules.py"),
        ("suite.py", "suite.py"),
        ("own/key.txt", "/own"),
        ("agent.py", "agent.py"),
        ("prompts.py", "prompts.py"),
    ],
)
def test_an_edit_is_noticed_and_named(project, file, named):
    before = inputs(project)
    edit(project / file)
    after = inputs(project)
    [change] = changes(before, after)
    assert named in change and before.fingerprint != after.fingerprint


def test_what_bears_on_no_score_is_no_change(project):
    before = inputs(project)
    for name in ("graders/unused.py", "notes.md", "grading.log"):
        edit(project / name)
    (project / "rows.jsonl").write_text(FILES["rows.jsonl"].replace("\n", "\r\n"))
    (project / "check.py").touch()
    after = inputs(project, "steps=9", "rollout.concurrency=1", "sandbox.starts=1", "trainer.learning_rate=0.1")
    assert changes(before, after) == [] and before.fingerprint == after.fingerprint


def test_a_limit_of_training_does_not_count_where_the_evaluation_has_its_own(project):
    before = inputs(project, "eval.max_turns=9")
    after = inputs(project, "eval.max_turns=9", "rollout.max_turns=3")
    assert changes(before, after) == [] and before.fingerprint == after.fingerprint


@pytest.mark.parametrize(
    "setting",
    [
        "eval.temperature=0.5",
        "eval.presence_penalty=1",
        "eval.timeout=9",
        "chat_template_kwargs.enable_thinking=false",
        "rollout.max_turns=3",
        "sandbox.memory_mb=99",
    ],
)
def test_a_setting_that_bears_on_scores_is_a_change(project, setting):
    before = inputs(project)
    after = inputs(project, setting)
    assert setting.partition("=")[0] in changes(before, after)[0] and before.fingerprint != after.fingerprint


def test_the_files_that_a_harness_copies_count(project):
    harness = f'harness={{command=["sh", "agent.sh"], files=["{project}/graders"]}}'
    before = inputs(project, harness)
    edit(project / "graders/unused.py")
    assert changes(before, inputs(project, harness)) == [
        f"The harness's files have changed: {project}/graders/unused.py."
    ]


def test_the_package_that_grades_maths_answers_counts(project):
    row = {"prompt": "2+2?", "reward_model": {"style": "rule", "ground_truth": "4"}}
    (project / "rows.jsonl").write_text(json.dumps(row))
    assert any(path.endswith("site-packages/math_verify") for path in inputs(project).held_out.code)


def test_the_code_of_an_environment_that_runs_in_another_process_counts(project):
    def environment_inputs():
        table = {"kind": "verifiers", "env": str(project / "game.py")}
        config = load_config({"run_dir": "run", "model": "model", "eval": {"tasks": table}}, [], RunConfig)
        return inputs_of(config, [], [Task("id", "prompt")])

    before = environment_inputs()
    edit(project / "game.py")
    edit(project / "rules.py")
    [change] = changes(before, environment_inputs())
    assert f"{project}/game.py, {project}/rules.py" in change


def test_another_process_finds_the_same_fingerprint(project):
    script = (
        "import pathlib, runpy, sys\n"
        "inputs = runpy.run_path(sys.argv[1])['inputs']\n"
        "print(inputs(pathlib.Path(sys.argv[2])).fingerprint)"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, __file__, project], env=env)
    assert int(printed) == inputs(project).fingerprint


def test_a_model_is_known_by_its_contents(project, tiny_model):
    model = shutil.copytree(tiny_model, project / "model")
    config = load_config(project / "run.toml", [], RunConfig)
    policy = ResolvedPolicy.check("policy", config.policies_by_id["policy"], training=False, local=False)
    before = inputs_of(config, [], [], [policy])
    weights = model / "model.safetensors"
    saved = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(weights, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    (model / "config.json").touch()
    after = inputs_of(config, [], [], [policy])
    assert changes(before, after) == [f"The model has changed: {weights}."]
    assert before.fingerprint == after.fingerprint


def test_code_from_a_notebooks_cell_is_known_by_what_it_does():
    def digest(helper="1", mark="2"):
        cell = {"__name__": "__main__"}
        exec(f"MARK = {mark}\ndef helper(): return {helper}\ndef score(attempt): return helper() > MARK", cell)
        return Digester().digest(cell["score"])

    assert digest() == digest() and len({digest(), digest(helper="3"), digest(mark="0")}) == 3


def test_objects_are_told_apart_by_their_state_and_not_by_their_repr():
    class Threshold:
        def __init__(self, value):
            self.value = value

    def digest(value):
        return Digester().digest(Task("id", "prompt", Threshold(value)))

    values = [1, 1.5, "1", [1], [[1]], {1: 2}, {"a": "b=c"}, b"1", range(1), range(2), lambda: 1, {1}, None, "None"]
    assert len(set(map(digest, values))) == len(values)
    assert list(map(digest, values)) == list(map(digest, values))


@pytest.mark.parametrize("harness", [[], ['harness={command=["sh", "agent.sh"], files=["graders"]}']])
@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_moving_a_project_changes_nothing_and_hides_no_edit(project, tmp_path_factory, monkeypatch, transfer, harness):
    monkeypatch.chdir(project)
    before = inputs(project, *harness)
    monkeypatch.chdir(moved := transfer(project, tmp_path_factory.mktemp("elsewhere") / "renamed"))
    after = inputs(moved, *harness)
    assert changes(before, after) == [] and before.fingerprint == after.fingerprint
    edit(moved / "check.py")
    assert changes(before, inputs(moved, *harness)) == [
        f"The code that scores the held-out tasks has changed: {moved}/check.py."
    ]
