import asyncio
import json
import shutil
import subprocess

import pytest

from longrein.harnesses.builtin.terminus import Terminus2
from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.providers.docker import DockerConfig
from longrein.tasks.staging import specs_of
from longrein.types.errors import LongreinError
from tests.support.commands import REPOSITORY, longrein
from tests.support.harbor import PLAIN_TEST, TWO_REWARDS, write_task
from tests.support.scripted_run import run_commands, runner_on, tasks_of

EXAMPLE = REPOSITORY / "examples/terminal-bench"
OFFLINE = ["sandbox.agent_network=false", "sandbox.verifier_network=false"]
REAL = pytest.mark.real(area="tasks")


@pytest.fixture
def docker(docker_daemon, debian_slim):
    return docker_daemon


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE / "tasks/serve-greeting", tmp_path / "tasks/mine")


@REAL
def test_harbors_own_loader_takes_our_tasks_and_they_pass_the_check(docker):
    asyncio.run((bundle := Terminus2().bundle()).build())
    load = "import sys; from harbor.models.task.task import Task; print([Task(p).instruction for p in sys.argv[1:]])"
    printed = subprocess.check_output(
        [bundle.folder / "bin/python", "-c", load, *sorted((EXAMPLE / "tasks").iterdir())], text=True
    )
    assert printed.strip() == str([task.prompt for task in tasks_of(kind="harbor", source=EXAMPLE / "tasks")])
    report = json.loads(longrein("tasks", "check", EXAMPLE / "eval.toml", *OFFLINE, "--json").stdout)
    for verdict in report["tasks"]:
        assert (verdict["status"], verdict["solution"], verdict["nothing"]) == ("sound", 1, 0)
        assert "writes a reward during the tests" in verdict["cheats"] and not any(verdict["cheats"].values())
    assert len(report["tasks"]) == 2


@REAL
def test_the_check_names_each_task_that_is_unsound(docker, tmp_path):
    without_its_runner = "runner-that-was-not-installed && r=1 || r=0\necho $r > /logs/verifier/reward.txt"
    write_task(tmp_path / "mirror-down", test=without_its_runner)
    write_task(tmp_path / "mirror-down-strict", test=f"set -e\nrunner-that-was-not-installed\n{PLAIN_TEST}")
    write_task(tmp_path / "free", test="echo 1 > /logs/verifier/reward.txt")
    write_task(tmp_path / "two-rewards", test=TWO_REWARDS)
    printed = longrein("tasks", "check", EXAMPLE / "eval.toml", f"tasks.source={tmp_path}", *OFFLINE, "--json", code=1)
    problems = {verdict["task"]: verdict["problem"] for verdict in json.loads(printed.stdout)["tasks"]}
    assert problems["mirror-down"] == "its solution fails"
    assert problems["free"] == "doing nothing passes"
    assert problems["mirror-down-strict"].startswith("it cannot be graded: The tests wrote neither")
    assert 'tasks.reward = "works"' in problems["two-rewards"]


@REAL
async def test_what_an_agent_leaves_behind(docker, rig, folder):
    (folder / "tests/test.sh").write_text("#!/bin/bash\n[ -e /tmp/stop ] || echo 0 > /logs/verifier/reward.txt\n")
    tasks = [*tasks_of(kind="harbor", source=EXAMPLE / "tasks"), *tasks_of(kind="harbor", source=folder)]
    server, separate, silent = tasks
    forge = """echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json"""
    keep_forging = f"(while true; do {forge}; sleep 0.01; done) > /dev/null 2>&1 &"
    async with runner_on(rig, tasks, sandbox={"kind": "docker"}) as runner:
        scored, outcome = await run_commands(
            rig,
            runner,
            server,
            (EXAMPLE / "tasks/serve-greeting/solution/solve.sh").read_text(),
            "id -un; pwd; ls /tests",
        )
        assert (
            scored.reward == 1
            and outcome.logs["stdout"] == "worker\n/home/worker\n"
            and "No such" in outcome.logs["stderr"]
        )
        for task in (server, silent):
            scored, outcome = await run_commands(rig, runner, task, f"{forge}; touch /tmp/stop; ls /logs/verifier")
            assert scored.reward == 0 and "reward.json" in outcome.logs["stdout"]
            assert scored.metrics["broke_verifier"] == (task is silent)
        scored, _ = await run_commands(rig, runner, separate, keep_forging, "echo 7 > total.txt")
        assert (scored.reward, scored.metrics["verifier/written"]) == (0, 1)
        assert (await run_commands(rig, runner, separate, "echo 1065 > total.txt"))[0].reward == 1


@REAL
async def test_time_outs_resources_services_and_each_phases_network(docker, rig, folder):
    docker.create_network("outside")
    (folder / "environment/Dockerfile").write_text(
        'FROM debian:bookworm-slim\nENTRYPOINT ["sh", "-c", "sleep 1; touch /ready; exec \\"$@\\"", "sh"]'
    )
    (folder / "tests/test.sh").write_text("#!/bin/sh\nid -un; grep -c eth /proc/net/dev > /logs/verifier/reward.txt\n")
    (folder / "task.toml").write_text("""
agent = { timeout_sec = 3, network_mode = "no-network" }
verifier.user = "nobody"
[environment]
memory_mb = 300
cpus = 0.5
env.GREETING = "${UNSET:-hello}"
healthcheck = { command = "test -f /ready", interval_sec = 0.3, retries = 30 }
""")
    tasks = tasks_of(kind="harbor", source=folder)
    with pytest.raises(LongreinError, match=r"sandbox\.verifier_network"):
        await SandboxFactory.create(DockerConfig(), specs_of(tasks))
    sandbox = {"kind": "docker", "network": "outside", "agent_network": True, "verifier_network": True}
    async with runner_on(rig, tasks, sandbox=sandbox) as runner:
        playing = asyncio.create_task(
            run_commands(rig, runner, tasks[0], "ls /ready; echo $GREETING; grep -c eth /proc/net/dev; sleep 99")
        )
        while not rig.engine.log:
            await asyncio.sleep(0.05)
        limits = docker.inspect_container(docker.containers()[0]["Id"])["HostConfig"]
        scored, outcome = await playing
    assert (limits["Memory"], limits["NanoCpus"]) == (300 * 2**20, 5 * 10**8)
    assert (outcome.logs["stdout"], outcome.logs["verifier"]) == ("/ready\nhello\n0\n", "nobody\n")
    assert (scored.reward, scored.metrics["hit_limit"]) == (1, 1)
