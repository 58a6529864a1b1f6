import asyncio
import json
import shutil
import subprocess

import pytest

from longrein.core.errors import LongreinError
from longrein.harnesses.adapters.terminus import Terminus2
from longrein.sandboxes.docker import DockerSandboxes
from longrein.tasks.staging import specs_of
from tests.support.commands import REPOSITORY, longrein
from tests.support.scripted_run import play, runner_on, tasks_of

EXAMPLE = REPOSITORY / "examples/terminal-bench"
OFFLINE = ["sandbox.agent_network=false", "sandbox.verifier_network=false"]
REAL = pytest.mark.real(area="tasks")


@pytest.fixture
def docker(docker_daemon, debian_slim):
    return docker_daemon


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE / "tasks/serve-greeting", tmp_path / "tasks/mine")


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('[[steps]]\nname = "a"', "several steps"),
        ('[environment]\nnetwork_mode = "allowlist"', "allowlist"),
        ('[[environment.mcp_servers]]\nname = "a"', "MCP servers"),
        ('[environment]\nos = "windows"', "windows"),
        ("[environment]\nnew_feature = 1", "new_feature"),
        ('[verifier.env]\nKEY = "${HOME}"', "tasks.pass_env"),
        ("[agent", "mine"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name_and_can_be_excluded(folder, toml, words):
    shutil.copytree(folder, folder.with_name("good"))
    (folder / "task.toml").write_text(toml)
    with pytest.raises(LongreinError, match=words):
        tasks_of(kind="harbor", source=folder.parent)
    assert [task.id for task in tasks_of(kind="harbor", source=folder.parent, exclude=["mine"])] == ["good"]


def test_an_older_task_saved_on_windows_loads(folder):
    (folder / "task.toml").write_bytes(
        b'\xef\xbb\xbfversion = "1.0"\r\n[environment]\r\nmemory = "2G"\r\nallow_internet = false'
    )
    (folder / "instruction.md").write_bytes(b"<!-- a canary line -->\r\n\r\nDo it.\r\n")
    [task] = tasks_of(kind="harbor", source=folder)
    assert (task.prompt, task.sandbox.memory_mb, task.sandbox.agent_network) == ("Do it.\n", 2048, False)


@REAL
def test_harbors_own_loader_takes_our_tasks_and_they_pass_the_check(docker):
    asyncio.run((bundle := Terminus2().bundle()).build())
    load = "import sys; from harbor.models.task.task import Task; print([Task(p).instruction for p in sys.argv[1:]])"
    printed = subprocess.check_output(
        [bundle.folder / "bin/python", "-c", load, *sorted((EXAMPLE / "tasks").iterdir())], text=True
    )
    assert printed.strip() == str([task.prompt for task in tasks_of(kind="harbor", source=EXAMPLE / "tasks")])
    report = json.loads(longrein("tasks", "check", EXAMPLE / "eval.toml", *OFFLINE, "--json").stdout)
    assert [(each["solution"], each["nothing"]) for each in report["tasks"]] == [(1, 0), (1, 0)]


@REAL
def test_the_check_lists_a_solution_that_fails_and_a_test_that_anyone_passes(docker, folder):
    (shutil.copytree(folder, folder.with_name("free")) / "tests/test.sh").write_text(
        "echo 1 > /logs/verifier/reward.txt\r\n"
    )
    (folder / "solution/solve.sh").write_text("#!/bin/sh\n")
    printed = longrein(
        "tasks", "check", EXAMPLE / "eval.toml", f"tasks.source={folder.parent}", *OFFLINE, code=1
    ).stdout
    assert all(line in printed for line in ("free: doing nothing passes", "mine: its solution fails", "0 of 2"))


@REAL
async def test_what_an_agent_leaves_behind(docker, rig, folder):
    (folder / "tests/test.sh").write_text("#!/bin/bash\nexit 1\n")  # It writes no reward.
    tasks = [*tasks_of(kind="harbor", source=EXAMPLE / "tasks"), *tasks_of(kind="harbor", source=folder)]
    server, separate, silent = tasks
    forge = """echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json"""
    keep_forging = f"(while true; do {forge}; sleep 0.01; done) > /dev/null 2>&1 &"
    async with runner_on(rig, tasks, sandbox={"kind": "docker"}) as runner:
        scored, outcome = await play(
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
            scored, outcome = await play(rig, runner, task, f"{forge}; ls /logs/verifier")
            assert scored.reward == 0 and "reward.json" in outcome.logs["stdout"]
        scored, _ = await play(rig, runner, separate, keep_forging, "echo 7 > total.txt")
        assert (scored.reward, scored.metrics["written"]) == (0, 1)
        assert (await play(rig, runner, separate, "echo 1065 > total.txt"))[0].reward == 1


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
        await DockerSandboxes().prepare(specs_of(tasks))
    sandbox = {"kind": "docker", "network": "outside", "agent_network": True, "verifier_network": True}
    async with runner_on(rig, tasks, sandbox=sandbox) as runner:
        playing = asyncio.create_task(
            play(rig, runner, tasks[0], "ls /ready; echo $GREETING; grep -c eth /proc/net/dev; sleep 99")
        )
        while not rig.engine.log:
            await asyncio.sleep(0.05)
        limits = docker.inspect_container(docker.containers()[0]["Id"])["HostConfig"]
        scored, outcome = await playing
    assert (limits["Memory"], limits["NanoCpus"]) == (300 * 2**20, 5 * 10**8)
    assert (outcome.logs["stdout"], outcome.logs["verifier"]) == ("/ready\nhello\n0\n", "nobody\n")
    assert (scored.reward, scored.metrics["hit_limit"]) == (1, 1)
