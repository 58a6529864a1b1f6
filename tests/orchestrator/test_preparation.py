"""What is settled before a run's first episode: which files its sandboxes see, and whether its prompts can be sent."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from longrein.config.loading import load_config
from longrein.harnesses.base import Assignment
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.preparation import prepare_harness, private_files
from longrein.orchestrator.task_sets import tasks_of
from longrein.sandboxes.spec import SandboxSpec
from longrein.types.errors import LongreinError
from tests.support.backends import task_with
from tests.support.scripted_run import SHELL_AGENT, run_commands, runner_on

SECRET = "the-answer-is-42"


def write_project(folder):
    """Every file but the agent's has the secret in it."""
    files = {
        "data/tasks.jsonl": json.dumps({"prompt": "Go.", "metadata": {"answer": SECRET}}),
        "check.py": f"def score(attempt):\n    return {SECRET!r} in attempt.replies\n",
        "out/latest/admin.key": SECRET,
        "out/earlier/run.json": SECRET,
        "out/earlier/metrics.jsonl": SECRET,
        ".git/objects/pack": SECRET,
        ".env": f"KEY={SECRET}",
        "agent/main.py": "print('agent')",
        "other.toml": f"# {SECRET}\n[tasks]\n",
        "run.conf": f"""# {SECRET}
run_dir = "{folder}/out/latest"
model = "unused"
tasks = {{ source = "data/tasks.jsonl", verifier.function = "check.py:score" }}
harness = {{ command = ["true"], files = ["."] }}
""",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "agent/shortcut").symlink_to("../data/tasks.jsonl")
    folder.chmod(0o755)
    return folder / "run.conf"


async def prepared(path, sandbox_table, *overrides):
    config = load_config(
        path, [f"sandbox.{key}={value}" for key, value in sandbox_table.items()] + [*overrides], RunConfig
    )
    tasks, _ = tasks_of(config)
    return config, await prepare_harness(config.harness, config.sandbox, tasks, private_files(config, tasks))


async def test_a_harnesss_folder_is_copied_without_the_runs_own_files(tmp_path):
    config, _ = await prepared(write_project(tmp_path), {"kind": "bubblewrap"})
    copied = config.harness.launch(Assignment("Go.", "http://gateway/v1", "key", "policy", 100, 10)).files
    assert sorted(copied) == ["/tmp/harness.prompt", f"/tmp/harness/{tmp_path.name}/agent/main.py"]
    with pytest.raises(LongreinError, match=r"harness\.files names .*check\.py, which the agent must not see"):
        await prepared(tmp_path / "run.conf", {"kind": "bubblewrap"}, f"harness.files=['{tmp_path}/check.py']")


async def test_a_mounted_folder_shows_none_of_the_runs_own_files(tmp_path, sandbox_table):
    _, sandboxes = await prepared(write_project(tmp_path), sandbox_table)
    async with sandboxes.open(SandboxSpec(mounts=(tmp_path,))) as sandbox:
        found = await sandbox.run(["grep", "-Rls", "-e", SECRET, "-e", "'agent'", str(tmp_path)], timeout=60)
    assert found.stdout == f"{tmp_path}/agent/main.py\n"


@pytest.mark.skipif(not os.access("/usr/src", os.W_OK), reason="it writes under /usr")
async def test_a_project_under_usr_is_hidden_from_bubblewrap():
    with tempfile.TemporaryDirectory(dir="/usr/src") as folder:
        _, sandboxes = await prepared(write_project(Path(folder)), {"kind": "bubblewrap"})
        async with sandboxes.open() as sandbox:
            found = await sandbox.run(["grep", "-Rls", "-e", SECRET, "-e", "'agent'", folder], timeout=60)
    assert found.stdout == f"{folder}/agent/main.py\n"


@pytest.mark.parametrize(("prompt", "cause"), [("é" * 70_000, "128 KiB"), ("a\0b", "NUL")], ids=["long", "NUL"])
async def test_a_prompt_that_cannot_be_an_argument_is_refused_and_works_as_input(rig, prompt, cause):
    task = task_with("test -f made", prompt)
    with pytest.raises(LongreinError, match=f"the task 't' .*{cause}.*stdin"):
        async with runner_on(rig, [task], {"command": ["agent", "--task={prompt}"]}):
            pass
    counting = SHELL_AGENT | {"command": ["sh", "-c", 'wc -c; echo Go. | "$@"', "sh", *SHELL_AGENT["command"]]}
    async with runner_on(rig, [task], counting) as runner:
        scored, outcome = await run_commands(rig, runner, task, "touch made")
    assert scored.reward == 1 and outcome.logs["stdout"].startswith(f"{len(prompt.encode())}\n")


async def test_a_harness_class_runs_its_bundles_python_and_may_list_its_packages(rig, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"""from longrein import Bundle, Harness, Launch
class Mine(Harness):
    def bundle(self):
        return Bundle(pip=["pytest==9.0.2"])
    def launch(self, assignment):
        env = {{"OPENAI_BASE_URL": assignment.base_url, "OPENAI_API_KEY": assignment.api_key}}
        return Launch(["python", "-c", "import pytest\\n" + open("{SHELL_AGENT["files"][0]}").read(), "Go."], env)
"""
    )
    task = task_with("test -f made")
    async with runner_on(rig, [task], {"kind": f"{tmp_path}/mine.py:Mine"}) as runner:
        scored, _ = await run_commands(rig, runner, task, "touch made")
    assert scored.reward == 1
