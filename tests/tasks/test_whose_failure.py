"""What would have failed whatever the agent did is a fault, and what the agent caused gets the lowest score."""

import asyncio
import secrets
import signal

import psutil
import pytest

from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.sandbox import CommandResult
from longrein.tasks.grading import Grader
from longrein.tasks.task import Attempt, Task
from longrein.types.errors import Fault
from tests.support.backends import graded, reward, task_with
from tests.support.gateway import until


@pytest.fixture
def function(tmp_path):
    def write(body, **settings):
        (tmp_path / "score.py").write_text(f"import re, sys\ncalls = []\nasync def score(attempt):\n    {body}\n")
        return {"function": f"{tmp_path}/score.py:score", **settings}

    return write


def sleeping(seconds):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", seconds]]


def replied(task, reply):
    return Grader().grade(Attempt.scripted(task, None, CommandResult(0, "", ""), reply))


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        ("no-such-runner -q", "needs the program no-such-runner"),
        ("true\nno-such-runner -q", "needs the program no-such-runner"),
        ("python3 -m nose", "needs the Python module nose"),
        ("python3 check.py", "needs .*check.py"),
        ({"command": "python3 c.py", "files": {"c.py": "import no_such_package"}}, "module no_such_package"),
        ({"command": "python3 c.py", "files": {"c.py": "assert (\n"}}, "not valid Python"),
        ("test -f made &&", "not valid for /bin/sh"),
        ("if true\ntest -f made", "not valid for /bin/sh"),
        ({"command": "sh c.sh", "files": {"c.sh": "if true\n"}}, "runs c.sh, which is not valid"),
        ("set -o no-such-option; test -f made", "not valid for /bin/sh"),
        ({"command": "sleep 600", "timeout": 0.5}, "time limit"),
    ],
)
async def test_a_command_that_no_answer_could_pass_is_a_fault(sandboxes, verifier, cause):
    with pytest.raises(Fault, match=cause):
        await graded(sandboxes, task_with(verifier), "touch made")


@pytest.mark.parametrize("verifier", ["./run.sh", "python3 run.py", "python3 -c 'import run'", "true && ./a.out"])
async def test_a_program_that_the_agent_did_not_write_is_a_wrong_answer(sandboxes, verifier):
    verdict = await graded(sandboxes, task_with(verifier, "Write run.sh or run.py."), "true")
    assert (verdict.score.total, verdict.broke_verifier) == (0, False)


@pytest.mark.parametrize(
    "script", ["echo 'sleep 600' > run.sh", "echo no-such-runner > run.sh", "truncate -s 9G a b; echo false > run.sh"]
)
async def test_an_agent_that_breaks_its_command_gets_the_lowest_score(sandboxes, script):
    task = task_with({"command": "sh run.sh", "timeout": 1}, files={"run.sh": "false"})
    verdict = await graded(sandboxes, task, script)
    assert (verdict.score.total, verdict.broke_verifier) == (0, True)


async def test_the_solution_is_the_control_where_the_untouched_task_hangs(sandboxes):
    task = task_with({"command": "sh run.sh", "timeout": 1}, solution="echo > run.sh", files={"run.sh": "sleep 600"})
    assert (await graded(sandboxes, task, "true")).broke_verifier


async def test_breaking_a_rubric_never_raises_its_score(sandboxes):
    tests = {"command": "sh tests/run.sh", "files": {"tests/run.sh": "sh -c '. ./work'"}, "timeout": 1}
    task = task_with({"rubric": [tests, {"command": "test -e debug.log", "weight": -1}]}, files={"work": "false"})
    for script in ("", "touch tests", "mkdir -p tests/run.sh", "echo 'rm debug.log; false' > work"):
        assert await reward(sandboxes, task, f"touch debug.log; {script}") == -1
    assert await reward(sandboxes, task, "echo 'sleep 600' > work") == -1


async def test_crashing_a_penalty_does_not_lift_it(sandboxes):
    penalty = {"command": 'python3 -c \'exit("TODO" not in open("work").read())\'', "weight": -1}
    task = task_with({"rubric": ["true", penalty]}, files={"work": ""})
    assert await reward(sandboxes, task, "true") == 1
    assert await reward(sandboxes, task, "echo TODO > work") == 0
    assert await reward(sandboxes, task, "printf 'TODO\\377' > work") == -1


async def test_an_answer_that_a_function_cannot_read_is_scored(sandboxes, function):
    task = task_with(function('return int(await attempt.sandbox.read("out.txt")) == 42'))
    scripts = ["echo dunno > out.txt", "true", "echo 42 > out.txt", "touch out.txt"]
    verdicts = [await graded(sandboxes, task, script) for script in scripts]
    assert [(v.score.total, v.broke_verifier) for v in verdicts] == [(0, True), (0, True), (1, False), (0, True)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("sys.exit(0)", "SystemExit"),
        ('return attempt.task.metadata["answer"]', "KeyError"),
        ('return int(await attempt.sandbox.read("out.txt")) == attempt.task.metadata["answer"]', "KeyError"),
        ("raise ConnectionError(attempt.harness.stdout)", "ConnectionError"),
        ("return None", "not a finite number"),
    ],
)
async def test_a_function_that_no_answer_could_pass_is_a_fault(sandboxes, function, body, cause):
    with pytest.raises(Fault, match=cause):
        await graded(sandboxes, task_with(function(body)), "echo 42 | tee out.txt")


async def test_a_function_that_breaks_on_the_solution_is_a_fault_though_it_grades_wrong_answers(sandboxes, function):
    task = task_with(function("return Scor(1) if attempt.harness.stdout else 0"), solution="echo 42")
    assert await reward(sandboxes, task, "true") == 0
    with pytest.raises(Fault, match="NameError"):
        await graded(sandboxes, task, "echo 42")


async def test_a_check_whose_child_is_killed_from_outside_runs_again(sandboxes):
    seconds = f"1.0{secrets.randbelow(10**6)}"
    grading = asyncio.create_task(graded(sandboxes, task_with(f"sleep {seconds} && test -f made"), "touch made"))
    await until(lambda: sleeping(seconds))
    sleeping(seconds)[0].kill()
    assert (await grading).score.total == 1


async def test_a_rubric_whose_items_all_pass_gives_exactly_one(function):
    assert (await replied(task_with({"rubric": [function("return 1")] * 6}), "")).score.total == 1


async def test_breaking_a_function_gives_the_lowest_reward_that_it_is_known_to_give(function):
    task = task_with(function('return 1 if re.search("[0-9]+", attempt.replies[-1])[0] == "42" else -2', lowest=-1))
    assert (await replied(task, "42")).score.total == 1
    assert (await replied(task, "dunno")).score.total == -1
    assert (await replied(task, "41")).score.total == -2
    assert (await replied(task, "dunno")).score.total == -2


async def test_an_outage_that_has_passed_is_not_held_against_the_agent(function):
    task = task_with(function("calls.append(0)\n    if len(calls) == 1: raise ConnectionError\n    return 1"))
    verdict = await replied(task, "42")
    assert (verdict.score.total, verdict.broke_verifier) == (1, False)


async def test_a_suites_own_verifier_follows_the_same_rule():
    class Strict:
        async def score(self, attempt):
            return 1 / len(attempt.replies[0].replace("?", "")) if attempt.replies[0] else 0

    assert (await replied(Task("t", "Go.", Strict()), "?")).broke_verifier


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_kill_from_outside_the_sandbox_is_a_fault(sandboxes, number):
    seconds = str(10**6 + secrets.randbelow(10**6))

    async with sandboxes.open() as sandbox:
        script = f"sleep 600 & kill -9 $!; exec sleep {seconds}"  # Ending its own children is an agent's daily work.
        running = asyncio.create_task(sandbox.run(["sh", "-c", script], timeout=60))
        await until(lambda: sleeping(seconds))
        sleeping(seconds)[0].send_signal(number)
        with pytest.raises(Fault, match="killed from outside"):
            await running


@pytest.mark.parametrize(
    "suicide",
    [
        "kill -9 $$",
        "sh -c 'kill -9 $PPID'",
        "sh -c 'kill $PPID'",
        "sh -c 'kill -9 0'",
        "sh -c 'kill -9 -1'",
        "exit 137",
        "python3 -c 'import ctypes, os; c = ctypes.CDLL(None).syscall; c(424, c(434, os.getppid(), 0), 9, 0, 0)'",
        "prlimit --pid $$ --cpu=1:1; while :; do :; done",
    ],
)
async def test_an_agent_cannot_turn_its_own_end_into_a_fault(sandboxes, suicide):
    async with sandboxes.open() as sandbox:
        result = await sandbox.run(["sh", "-c", f"{suicide}; sleep 30"], timeout=60)
    assert result.exit_code in (137, 143)


async def test_running_out_of_its_own_memory_is_the_agents_doing(sandbox_table):
    small = await SandboxFactory.create(SandboxConfig.model_validate(sandbox_table | {"memory_mb": 200}))
    async with small.open() as sandbox:
        result = await sandbox.run(["python3", "-c", "import time; x = b'x' * 2**29; time.sleep(30)"], timeout=60)
    assert result.limit == "memory"
