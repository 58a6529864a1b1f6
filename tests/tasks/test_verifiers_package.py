"""Environments for the real `verifiers` package, in both of its forms."""

import os
import signal
import subprocess
import sys

import pytest
from uv import find_uv_bin

from longrein.tasks.envs import verifiers as adapter
from longrein.types.errors import Fault, LongreinError
from tests.support.gateway import assert_trained_is_sampled
from tests.support.materials import cached
from tests.support.scripted_run import tasks_of
from tests.tasks.test_envs import EXAMPLES, call, run_env

CLASSIC = '''
import verifiers as vf
from datasets import Dataset

def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

class Sums(vf.ToolEnv):
    @vf.stop(priority=100)
    async def gave_up(self, state):
        said = state["trajectory"][-1]["completion"][-1].content if state["trajectory"] else ""
        return 1 / (said != "crash") == 0

def right(completion, answer):
    return float(answer in (completion[-1].content or ""))

def judged(completion):
    raise ConnectionError("The judge is down.")

def load_environment(judge=False):
    def rows(*pairs):
        return Dataset.from_list([{"question": f"Add {a} and {b}.", "answer": str(a + b)} for a, b in pairs])

    rubric = vf.Rubric(funcs=[right, judged] if judge else [right])
    return Sums(tools=[add], dataset=rows((2, 3), (4, 4)), eval_dataset=rows((1, 8)), rubric=rubric)
'''


def python_with(requirement):
    def build(folder):
        subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, folder], check=True)
        install = [find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode", "--python", folder, requirement]
        subprocess.run(install, check=True)

    return str(cached("verifiers", requirement, build) / "bin/python")


@pytest.fixture
def classic(tmp_path):
    (tmp_path / "sums.py").write_text(CLASSIC)
    return {"kind": "verifiers", "env": str(tmp_path / "sums.py"), "python": python_with("verifiers==0.3.1")}


@pytest.mark.real(area="tasks")
async def test_a_classic_environment_runs_its_tools_and_rubric(qwen_rig, classic):
    task, _ = tasks_of(**classic)
    scored, record = await run_env(qwen_rig, task, call("add", a=2, b=3), "It is 5.")
    assert (scored.reward, scored.metrics["verifier/right"], len(record["sequences"])) == (1, 1, 1)
    assert "<tool_response>\n5" in qwen_rig.decode(qwen_rig.engine.log[-1].prompt)
    assert_trained_is_sampled(record["sequences"], qwen_rig.engine.log)
    scored, _ = await run_env(qwen_rig, task, call("add", a=2, b=3), max_turns=1)
    assert (scored.reward, scored.metrics["hit_limit"], scored.metrics["broke_verifier"]) == (0, 1, 0)
    scored, _ = await run_env(qwen_rig, task, "crash")
    assert (scored.reward, scored.metrics["broke_verifier"]) == (0, 1)
    assert [task.metadata["answer"] for task in tasks_of(**classic, split="eval")] == ["9"]


@pytest.mark.real(area="tasks")
async def test_a_judge_that_is_down_is_a_fault_although_the_rubric_would_give_0(qwen_rig, classic):
    task, _ = tasks_of(**classic, args={"judge": True})
    assert await run_env(qwen_rig, task, "It is 5.") is None


@pytest.mark.real(area="tasks")
async def test_a_worker_that_was_killed_is_started_again(qwen_rig, classic):
    task, _ = tasks_of(**classic)
    [process] = [worker.process for settings, worker in adapter._workers.items() if classic["env"] in settings]
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    assert (await run_env(qwen_rig, task, "It is 5."))[0].reward == 1


@pytest.mark.real(area="tasks")
def test_a_task_is_not_scored_by_other_code_than_it_was_loaded_with(classic, tmp_path):
    task, _ = tasks_of(**classic)
    [process] = [worker.process for settings, worker in adapter._workers.items() if classic["env"] in settings]
    (tmp_path / "sums.py").write_text(CLASSIC.replace("answer in", "answer not in"))
    process.stdin.close()
    assert process.wait(30) == 0
    with pytest.raises(Fault, match="other tasks or other code"):
        task.env()


@pytest.mark.real(area="tasks")
async def test_a_taskset_runs_in_its_own_harness(qwen_rig):
    settings = {"kind": "verifiers", "env": f"{EXAMPLES}/spell.py", "python": python_with("verifiers==0.4.0")}
    task = tasks_of(**settings)[0]
    assert [(await run_env(qwen_rig, task, reply))[0].reward for reply in ("BIT", "bit")] == [1, 0.5]
    with pytest.raises(LongreinError, match=r"It runs commands.*args\.agent\.runtime\.type"):
        tasks_of(**settings, args={"agent": {"harness": {"id": "bash"}}})


def test_a_python_that_cannot_run_the_environment_is_named(tmp_path):
    with pytest.raises(LongreinError, match=r"Cannot run .*absent.*Correct `python`"):
        tasks_of(kind="verifiers", env="gsm8k", python=str(tmp_path / "absent"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    with pytest.raises(LongreinError, match="empty/bin/python has no `verifiers`"):
        tasks_of(kind="verifiers", env="gsm8k", python=str(tmp_path / "empty/bin/python"))
