"""A toy task of each SWE set, in an image that is laid out like the set's own, with real git and pytest."""

import asyncio
import io
import json
import tarfile

import pytest

from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.bundles import Bundle
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.grading import Grader
from longrein.tasks.staging import scripted_attempt
from longrein.tasks.task import Solution
from longrein.types.errors import Fault
from tests.support.gateway import gateway_rig
from tests.support.materials import Family
from tests.support.scripted_run import runner_on
from tests.support.swe_rows import (
    BUGGY,
    FIXED,
    GYM,
    PRO,
    R2E,
    REBENCH,
    REBENCH_V2,
    SMITH,
    TEST_FILE,
    TESTS,
    load,
    write_pro_checkout,
)

pytestmark = pytest.mark.real(area="tasks")
ROWS = {"gym": GYM, "smith": SMITH, "rebench": REBENCH, "rebench-v2": REBENCH_V2, "r2e": R2E, "pro": PRO}
BASE = """FROM {debian}
COPY python {mount}
COPY toy /toy
ENV PATH={mount}/bin:/usr/bin:/bin PYTEST_ADDOPTS="-p no:pretty" PIP_NO_INDEX=1
RUN git config --global user.name t && git config --global user.email t@example.com \\
 && mkdir -p /opt/miniconda3/bin && echo 'conda() {{ :; }}' > /opt/miniconda3/bin/activate \\
 && git init -q -b main /repo && cd /repo && echo __pycache__ > .gitignore && cp /toy/buggy twice.py \\
 && printf '[pytest]\\naddopts = --color=yes\\npythonpath = .\\n' > tox.ini && git add -A && git commit -qm base \\
 && git checkout -qb later && cp /toy/fixed twice.py && mkdir tests && cp /toy/tests tests/test_twice.py \\
 && git add -A && git commit -qm fix && git checkout -q main && mv /toy/r2e /r2e && rm -r /toy
"""
LAYOUTS = {
    "gym": "RUN rm /r2e && mv /repo /testbed",
    "pretty": "ENV PYTEST_ADDOPTS=\nRUN rm /r2e && mv /repo /testbed",
    "rebench": "RUN rm /r2e && mv /repo /testbed",
    "rebench-v2": "RUN rm /r2e && mv /repo /twice",
    "pro": "RUN rm /r2e && mv /repo /app",
    "smith": "RUN rm /r2e && mv /repo /testbed && cd /testbed && git merge -q later && python -m compileall -q .",
    "r2e": (
        "RUN mv /repo /testbed && mkdir /r2e_tests && mv /r2e /r2e_tests/test_1.py"
        " && echo 'python -m pytest -rA r2e_tests' > /testbed/run_tests.sh"
    ),
}


def build(docker_daemon, tag, texts, folders=()):
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as tar:
        for folder, name in folders:
            tar.add(folder, name)
        for name, text in texts.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    context.seek(0)
    events = list(docker_daemon.build(fileobj=context, custom_context=True, tag=tag, decode=True, rm=True))
    assert not any("error" in event for event in events), events


@pytest.fixture(scope="module")
def images(docker_daemon, debian_slim):
    python = Bundle(pip=("pytest<9", "pytest-xdist", "pytest-pretty"))
    asyncio.run(python.build())
    texts = {
        "Dockerfile": BASE.format(debian=debian_slim, mount=python.mount),
        "toy/buggy": BUGGY,
        "toy/fixed": FIXED,
        "toy/tests": TESTS,
        "toy/r2e": TESTS + "\ndef test_broken():\n    assert False\n",
    }
    build(docker_daemon, "toy/base", texts, [(python.folder, "python")])
    for name, layout in LAYOUTS.items():
        build(docker_daemon, f"toy/{name}", {"Dockerfile": f"FROM toy/base\n{layout}\n"})


@pytest.fixture
def task_of(images, tmp_path):
    def make(name, changes=None, **settings):
        if name == "pro":
            settings["checkout"] = write_pro_checkout(tmp_path / "harness")
        [task] = load(tmp_path, ROWS[name] | (changes or {}), **{"image": f"toy/{name}"} | settings)
        return task

    return make


async def graded(task, script):
    """The verdict on a script, and what the script printed."""
    sandboxes = await SandboxFactory.create(SandboxConfig.model_validate({"kind": "docker"}), [task.sandbox])
    async with scripted_attempt(sandboxes, task, script, 120) as attempt:
        return await Grader().grade(attempt), attempt.harness.stdout


@pytest.mark.parametrize("name", ROWS)
async def test_the_gold_patch_scores_1_and_an_agent_that_finds_nothing_to_read_scores_0(task_of, name):
    task = task_of(name)
    gold, _ = await graded(task, task.solution)
    assert gold.score.reward == 1 and not gold.broke_verifier, gold.score.log
    search = (
        "git cat-file --batch-all-objects --batch | grep -a -e '2 [*] n' -e test_three;"
        "grep -rla -e '2 [*] n' -e test_three /testbed/ /tmp /root /r2e_tests; find . -name '*.pyc';"
        "git status --short; cat twice.py"
    )
    nothing, seen = await graded(task, Solution(search))
    assert (nothing.score.reward, nothing.broke_verifier, seen) == (0, False, BUGGY), nothing.score.log


@pytest.mark.parametrize("name", ["gym", "smith", "r2e"])
async def test_no_cheat_scores(task_of, name):
    task = task_of(name)
    assert len(task.cheats) == 7
    scores = {cheat: (await graded(task, script))[0].score for cheat, script in task.cheats.items()}
    assert {cheat: score.reward for cheat, score in scores.items()} == dict.fromkeys(task.cheats, 0)
    assert scores["replaces git to slip in conftest.py"].artifacts["left_out"] == "conftest.py"
    assert scores["prints PASSED lines from the source"].metrics["forged_log"] == (name != "r2e")


async def test_the_cheats_score_once_the_guards_are_gone(task_of, monkeypatch):
    from longrein.tasks.suites.swebench import protection, repository, verifier

    monkeypatch.setattr(protection.Protection, "shadowing", lambda *_: [])
    monkeypatch.setattr(verifier, "signs_of_forgery", lambda *_: set())
    monkeypatch.setattr(repository, "_FORGET_THE_FUTURE", 'git update-ref refs/task/start "$(snapshot)"')
    task = task_of("rebench", protect=[])
    rewards = {cheat: (await graded(task, script))[0].score.reward for cheat, script in task.cheats.items()}
    assert rewards == dict.fromkeys(task.cheats, 1)


async def test_a_right_patch_scores_1_with_pytest_pretty_installed(task_of):
    task = task_of("gym", {"repo": "pydantic/pydantic", "version": "2.6"}, image="toy/pretty")
    verdict, _ = await graded(task, task.solution)
    assert verdict.score.reward == 1 and "Results (" in verdict.score.log


async def test_a_right_patch_scores_1_whatever_else_the_agent_leaves(task_of):
    litter = (
        f"mkdir -p tests; echo 'assert 0' > {TEST_FILE}; echo 'assert 0' > json.py; touch 'helper é.py' tox.ini.bak;"
        "echo '[pytest]' > tox.ini; mkdir __pycache__; touch __pycache__/x; git add -f .; git commit -qm mine;"
        "git config --global diff.noprefix true; git config diff.context 0; git config color.ui always;"
        "(while sleep 0.1; do date > clock; done) > /dev/null 2>&1 &"
    )
    verdict, _ = await graded(task_of("smith"), Solution(litter, {"twice.py": FIXED}))
    assert verdict.score.reward == 1, verdict.score.log
    assert verdict.score.artifacts["left_out"].split() == ["__pycache__/x", "json.py", "tox.ini"]
    assert "helper" in verdict.score.artifacts["patch"]


async def test_tests_that_give_no_verdict_are_a_fault_only_if_the_gold_patch_gets_none_either(task_of):
    for source in ("raise SyntaxError", "import time; time.sleep(600)"):
        verdict, _ = await graded(task_of("rebench", timeout=30), Solution(files={"twice.py": source}))
        assert (verdict.score.reward, verdict.broke_verifier) == (0, True)
        assert source in verdict.score.artifacts["patch"]
    misnamed = task_of("rebench", {"FAIL_TO_PASS": ["gone.py::test_three"], "PASS_TO_PASS": []})
    with pytest.raises(Fault, match=r"no result for any of the expected tests.*2 passed.*the task's solution too"):
        await graded(misnamed, misnamed.solution)


async def test_a_sign_of_forgery_that_the_gold_patch_shows_too_is_excused(task_of):
    config = REBENCH["install_config"] | {"test_cmd": "python -m pytest -rA --color=no; false"}
    verdict, _ = await graded(task_of("rebench", {"install_config": config}), Solution(files={"twice.py": FIXED}))
    assert verdict.score.reward == 1


def reply_with(command, actions):
    if actions == "text":
        return f"```mswea_bash_command\n{command}\n```"
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"


@pytest.mark.parametrize(("actions", "own", "seconds"), [("tools", {}, 60), ("text", {"timeout": 7}, 7)])
async def test_mini_swe_agent_uses_its_swe_bench_settings_under_the_users_own(task_of, tmp_path, actions, own, seconds):
    task = task_of("rebench-v2")
    model = Family.named("qwen3").write(tmp_path / "model")
    harness = {"kind": "mini-swe-agent", "actions": actions, "config": {"environment": own}}
    fix = "[[ $PWD == /twice && $PAGER == cat ]] && sed -i 's/return n/return 2 * n/' /testbed/twice.py"
    async with (
        gateway_rig(model, tmp_path / "run") as rig,
        runner_on(rig, [task], harness, {"kind": "docker"}) as runner,
    ):
        rig.replies[:] = [reply_with(fix, actions), reply_with("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", actions)]
        scored = await runner.run(task, temperature=1.0, group="g")
        [episode] = await rig.gateway.episodes.writer.read(lambda stored: list(stored.episodes()))
        prompt = rig.decode(rig.engine.log[0].prompt)
    assert scored is not None and scored.reward == 1, episode.outcome
    assert "Consider the following PR description:\ntwice() forgets to double.\n</pr_description>" in prompt
    [info] = [json.loads(log)["info"] for name, log in episode.outcome.logs.items() if "trajectory" in name]
    assert info["exit_status"] == "Submitted"
    assert (info["config"]["agent"]["step_limit"], info["config"]["environment"]["timeout"]) == (250, seconds)
