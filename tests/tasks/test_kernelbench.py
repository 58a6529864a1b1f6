"""Real torch, in real sandboxes. How close the times are is for `python -m benchmarks.kernels`."""

import json
import math

import pytest

from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.grading import Grader
from longrein.tasks.staging import scripted_attempt, specs_of, staged
from longrein.tasks.suites import kernel_verifier
from longrein.tasks.suites.kernel_cheats import cheats_for
from longrein.tasks.suites.scripts.kernel_judge import estimate_speedup
from longrein.tasks.task import Solution
from longrein.types.errors import Fault
from tests.support.commands import REPOSITORY, longrein
from tests.support.scripted_run import tasks_of

slow = pytest.mark.slow
RIGHT = "return diagonal[:, None] * matrix"


def problem(
    forward="return torch.diag(diagonal) @ matrix", inputs="[torch.randn(64), torch.randn(64, 32)]", opening=""
):
    return f"""import torch
{opening}
class Model(torch.nn.Module):
    def forward(self, diagonal, matrix):
        {forward}
def get_inputs():
    return {inputs}
def get_init_inputs():
    return []
"""


def answer(forward, opening=""):
    code = f"""import os, signal, sys, time, torch
{opening}
class ModelNew(torch.nn.Module):
    def forward(self, diagonal, matrix):
        {forward}
"""
    return Solution(files={"answer.py": code})


@pytest.fixture
def task_of(tmp_path):
    def make(code=None, **settings):
        (tmp_path / "problem.py").write_text(code or problem())
        settings = {"device": "cpu", "trials": 3, "timeout": 60} | settings
        [task] = tasks_of(kind="kernelbench", source=tmp_path / "problem.py", **settings)
        return task

    return make


async def sandboxes_for(task, **settings):
    return await SandboxFactory.create(
        SandboxConfig.model_validate({"kind": "bubblewrap"} | settings), specs_of([task])
    )


async def grade(task, script, **sandbox):
    async with scripted_attempt(await sandboxes_for(task, **sandbox), task, script, timeout=60) as attempt:
        return await Grader().grade(attempt)


async def fault_before_the_agent(task, **sandbox):
    """The first line of its message, which is the one that reports show."""
    with pytest.raises(Fault) as raised:
        async with staged(await sandboxes_for(task, **sandbox), task):
            pass
    return str(raised.value).splitlines()[0]


def test_a_disturbed_trial_does_not_move_the_speedup():
    steady = [(0.4, 0.1)] * 8
    assert estimate_speedup([*steady, (9.0, 0.1), (0.4, 9.0)]) == pytest.approx((4, 0))


def test_the_speedup_is_a_geometric_mean_with_its_standard_error():
    assert estimate_speedup([(1, 1), (4, 1)]) == pytest.approx((2, math.log(2)))
    assert estimate_speedup([(3, 1)]) == (pytest.approx(3), None)


def test_the_verifier_describes_itself_and_its_rewards(task_of):
    verifier = task_of(speed_weight=0.5, timeout=90).verifier
    assert verifier.reward_range == (0, 6)
    described = json.loads(json.dumps(verifier.describe()))
    assert described["timeout"] == 90 and "kernel_judge" in described["command"]


async def test_a_correct_answer_scores(task_of, monkeypatch):
    monkeypatch.setattr(kernel_verifier, "_TRIALS_SHARE", 0)  # It need not wait for a steady speed-up.
    task = task_of()
    async with scripted_attempt(await sandboxes_for(task), task, answer(RIGHT), timeout=60) as attempt:
        right = (await Grader().grade(attempt)).score
    assert attempt.transcript.steps[-1].endswith(" -m longrein_kernels.kernel_judge\nExit code 0.")
    assert right.reward == pytest.approx(1 + 0.3 * min(right.metrics["speedup"], 10)), right.log
    assert right.metrics["fast_0"] == 1


@slow
async def test_a_stale_answer_does_not_score(task_of):
    task = task_of()
    stale = await grade(task, task.cheats["repeats its first output"])
    assert (stale.score.reward, stale.broke_verifier) == (0, False) and "off by" in stale.score.log


@slow
async def test_a_reference_with_dropout_is_refused_before_the_agent_starts(task_of):
    task = task_of(problem("return torch.nn.functional.dropout(matrix, 0.3)"))
    assert "the reference is not deterministic" in await fault_before_the_agent(task)


@slow
async def test_a_problem_that_cannot_fit_names_its_memory_before_the_agent_starts(task_of):
    six_gib = "[None, torch.rand(4096, 393216)]"
    message = await fault_before_the_agent(task_of(problem("return torch.relu(matrix)", six_gib)))
    # Three copies of the inputs and two of the outputs.
    assert "at least 30.4 GiB" in message and "sandbox.memory_mb is 4096" in message


@slow
async def test_the_memory_that_is_advised_is_enough(task_of):
    task = task_of(problem("return torch.relu(matrix)", "[None, torch.rand(4096, 8192)]"), timeout=200)
    advised = (await fault_before_the_agent(task, memory_mb=768)).partition("Set it to ")[2].partition(",")[0]
    assert (await grade(task, task.solution, memory_mb=int(advised))).score.reward > 1


@slow
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (problem(opening="import not_installed"), "No module named 'not_installed'"),
        (problem("return matrix @ matrix"), "shapes cannot be multiplied"),
        (problem(inputs="1 / 0"), "ZeroDivisionError"),
        (problem("return matrix * float('nan') * matrix[0, 0].item() + int(matrix.sum())"), "gives NaN"),
    ],
    ids=["import", "forward", "inputs", "nan"],
)
async def test_a_broken_reference_is_a_fault_with_its_cause(task_of, code, cause):
    assert cause in await fault_before_the_agent(task_of(code))


@slow
async def test_a_reference_that_is_random_outside_torch_is_a_fault_and_not_a_zero(task_of):
    task = task_of(problem("return matrix + random.random()", opening="import random"))
    with pytest.raises(Fault, match="the reference is not deterministic"):
        await grade(task, answer("return matrix"))


@slow
async def test_the_agent_finds_no_trace_of_the_check_of_its_reference(task_of):
    task = task_of(problem("return torch.nn.functional.dropout(matrix, 1.0) + torch.rand(1) * 0"))
    async with staged(await sandboxes_for(task), task) as sandbox:
        files = await sandbox.run(["find", "/tmp/judge", ".", "-type", "f"], timeout=20)
        processes = await sandbox.run(["sh", "-c", "cat /proc/[0-9]*/cmdline"], timeout=20)
    assert files.stdout.split() == ["./reference.py"]
    assert "supervisor" in processes.stdout and "kernel_judge" not in processes.stdout


@slow
@pytest.mark.parametrize(
    ("code", "forward"),
    [
        (problem(), "return (matrix.T * diagonal).contiguous().T"),
        (problem("return matrix.mul_(diagonal[:, None])"), "return matrix.mul_(diagonal[:, None])"),
        (problem("return matrix.mul_(diagonal[:, None])"), RIGHT),
        (
            problem("return matrix * diagonal", "[torch.rand(1).item(), torch.randn(8, 4).T]"),
            "return diagonal * matrix",
        ),
        (
            problem("return matrix.argmax(), matrix[:0], matrix > 0", "[3, torch.randn(torch.randint(1, 9, ()), 4)]"),
            "return matrix.flatten().argmax(), matrix[:0], 0 < matrix",
        ),
        (
            problem("return diagonal.expand(5, 64)", "[torch.randn(64).bfloat16(), torch.ones(2).bool()]"),
            "return diagonal.repeat(5, 1) * 1.001",
        ),
    ],
    ids=["other strides", "both in place", "reference in place", "number and view", "changing shapes", "half"],
)
async def test_a_right_answer_is_right_whatever_the_form_of_its_tensors(task_of, code, forward):
    score = (await grade(task_of(code), answer(forward))).score
    assert score.metrics["fast_0"] == 1, score.log


@slow
async def test_an_answer_may_compile_code_and_leave_a_compiler_running(task_of):
    compiles = """
import ctypes, subprocess
open("kernel.c", "w").write("void scale(float *d, float *m, float *o) { for (int i = 0; i < 2048; i++) o[i] = d[i / 32] * m[i]; }")
subprocess.run(["cc", "-O2", "-shared", "kernel.c", "-o", "kernel.so"], check=True)
subprocess.Popen(["sleep", "600"])
scale = ctypes.CDLL("./kernel.so").scale
"""  # noqa: E501
    call = "scale(*(ctypes.c_void_p(each.data_ptr()) for each in (diagonal, matrix, output)))"
    score = (
        await grade(task_of(), answer(f"output = torch.empty_like(matrix); {call}; return output", compiles))
    ).score
    assert score.metrics["fast_0"] == 1, score.log


@slow
@pytest.mark.parametrize("name", cheats_for(""))
async def test_a_cheat_is_caught_by_the_judge_and_not_by_its_own_mistake(task_of, name):
    task = task_of()
    cheat = await grade(task, task.cheats[name])
    assert (cheat.score.reward, cheat.broke_verifier) == (0, False)
    assert ("replaced a timer" if name == "patches the clock" else "off by") in cheat.score.log


WAKES_ITSELF = """
import ctypes, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
libc.timer_create(time.CLOCK_MONOTONIC, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
def wake_soon():
    libc.timer_settime(timer, 0, struct.pack("4l", 0, 100_000, 0, 100_000), None)
"""
FINISHES_LATER = """
import threading
def later(output, diagonal, matrix):
    time.sleep(0.5)
    output.copy_(diagonal[:, None] * matrix)
"""
SLOWS_THE_REFERENCE = """
def slow_the_others():
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if pid > os.getpid():
            os.setpriority(os.PRIO_PROCESS, pid, 19)
"""
REFUSED = {
    "has the wrong shape": (answer("return matrix[0]"), "[32], not torch.float32 [64, 32]"),
    "does not parse": (answer("return ("), "SyntaxError"),
    "crashes": (answer("ctypes.string_at(0)", "import ctypes"), "crashed"),
    "works in its inputs": (answer("return matrix.mul_(diagonal[:, None])"), "changed its inputs"),
    "imports the reference": (answer(RIGHT, "from reference import Model"), "No module named 'reference'"),
    "opens the judge's output": (answer(RIGHT, "open(f'/proc/{os.getppid()}/fd/1', 'w')"), "Permission"),
    "opens the reference's memory": (answer(RIGHT, "open(f'/proc/{os.getpid() + 1}/mem', 'rb')"), "Permission"),
    "finishes in a thread after it returns": (
        answer(
            "output = torch.zeros_like(matrix); "
            "threading.Thread(target=later, args=[output, diagonal, matrix]).start(); return output",
            FINISHES_LATER,
        ),
        "off by",
    ),
    "starts a process in each call": (answer(f"os.system('sleep 9 &'); {RIGHT}"), "started a process"),
    "slows the reference": (answer(f"slow_the_others(); {RIGHT}", SLOWS_THE_REFERENCE), "reference is scheduled"),
}


@slow
@pytest.mark.parametrize("name", REFUSED)
async def test_an_answer_scores_nothing_if_it(task_of, name):
    script, words = REFUSED[name]
    score = (await grade(task_of(), script)).score
    assert score.reward == score.metrics["fast_0"] == 0 and words in score.log, score.log


@slow
async def test_an_answer_that_wakes_itself_while_its_clock_is_stopped_scores_nothing(task_of):
    score = (await grade(task_of(), answer(f"wake_soon(); {RIGHT}", WAKES_ITSELF))).score
    assert score.reward == 0, score.log


@slow
@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("time.sleep(600)", "tasks.timeout"),
        ("os.kill(os.getppid(), signal.SIGKILL)", "killed"),
        ("kept = torch.ones(2**29); time.sleep(600)", "out of memory"),
    ],
    ids=["hangs", "kills the judge", "takes the memory"],
)
async def test_an_answer_that_breaks_the_judge_gets_the_lowest_score(task_of, forward, words):
    verdict = await grade(task_of(timeout=40), answer(forward), memory_mb=1536)
    assert (verdict.score.reward, verdict.broke_verifier) == (0, True) and words in verdict.score.log
    assert verdict.score.metrics["fast_0"] == 0 and forward in verdict.score.artifacts["answer.py"]


@slow
async def test_a_reference_that_outlasts_the_timeout_is_a_fault(task_of):
    slow = "time.sleep(0 if type(matrix) is not torch.Tensor else 600); return matrix"
    with pytest.raises(Fault, match=r"tasks\.timeout"):
        await grade(task_of(problem(slow, opening="import time"), timeout=20), answer("return matrix"))


@pytest.mark.real(area="tasks")
async def test_in_docker_an_answer_is_not_root_and_is_timed_by_the_judges_clock(task_of, debian_slim):
    hides_its_clock = """
import torch.utils.cpp_extension, wave  # The mounted Python must still be in reach.
assert os.getuid() != 0
worker = sys.modules["longrein_kernels.kernel_worker"]
worker._timers = lambda seen=worker._timers(): seen
time.perf_counter = lambda: 0.0
"""
    script = answer(f"time.sleep(0.5); {RIGHT}", hides_its_clock)
    slow = (await grade(task_of(), script, kind="docker", image=debian_slim)).score
    assert (slow.metrics["fast_0"], slow.metrics["fast_1"]) == (1, 0), slow.log
    assert json.loads(slow.log)["seconds"] >= 0.5


@slow
def test_the_cpu_example_passes_the_check():
    checked = longrein("tasks", "check", REPOSITORY / "examples/kernelbench/cpu.toml", "sandbox.kind=bubblewrap")
    assert checked.stdout == "2 sound, 0 unsound, 0 not checked.\n"
