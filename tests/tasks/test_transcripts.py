"""Each episode keeps what its verifier ran, how that ended, and what it printed."""

import subprocess

import pytest

from longrein.sandboxes.sandbox import CommandResult
from longrein.tasks.grading import Grader
from longrein.tasks.task import Attempt, Score, Task
from tests.support.backends import task_with
from tests.support.commands import REPOSITORY, read_lines
from tests.support.scripted_run import run_commands, runner_on


async def outcome_of(rig, verifier, command="echo working"):
    task = task_with(verifier)
    async with runner_on(rig, [task]) as runner:
        _, outcome = await run_commands(rig, runner, task, command)
    return outcome


async def test_a_rubric_keeps_the_steps_and_artifacts_of_its_command_function_and_judge(rig, hosted, tmp_path):
    (tmp_path / "check.py").write_text(
        "from longrein import Score\ndef score(attempt): return Score(0.25, artifacts={'notes': 'too long'})"
    )
    rubric = [
        {"name": "made", "command": "test -f made || exit 3", "weight": 2},
        {"name": "short", "function": f"{tmp_path}/check.py:score"},
        {"name": "tidy", "criterion": "The work is tidy."},
    ]
    hosted.replies.append("Half of it is.\nSCORE: 0.5")
    outcome = await outcome_of(rig, {"rubric": rubric, "judge": "openai/judge"})
    assert outcome.logs["verifier steps"].splitlines() == [
        "[made, with weight 2]",
        "$ test -f made || exit 3",
        "Exit code 3.",
        "[short, with weight 1]",
        f"Called the function {tmp_path}/check.py:score.",
        "It returned 0.25.",
        "[tidy, with weight 1]",
        "Asked the judge openai/judge: The work is tidy.",
        "It gave 0.5.",
    ]
    assert "Half of it is." in outcome.logs["verifier"] and outcome.logs["notes"] == "too long"


async def test_an_episode_whose_verifier_is_broken_keeps_its_logs_and_none_of_the_controls(rig):
    outcome = await outcome_of(rig, {"rubric": ["echo first", "echo second; no-such-runner"]})
    assert (outcome.reward, outcome.fault_stage, outcome.logs["stdout"]) == (None, "verifier", "working\n")
    assert outcome.logs["verifier steps"].count("$ echo second; no-such-runner\nExit code 127.\nNo verdict: ") == 1
    assert outcome.logs["verifier"].startswith("item_1: 1\nfirst\n\nsecond\n")


async def test_a_verifier_that_the_agent_hangs_says_so(rig):
    outcome = await outcome_of(rig, {"command": "test ! -e pipe || cat pipe", "timeout": 1}, "mkfifo pipe")
    steps = outcome.logs["verifier steps"]
    assert outcome.reward == 0 and "Ended by its time limit." in steps and "The agent is the cause" in steps


async def test_a_suites_own_verifier_is_named_before_its_notes():
    class Spelling:
        async def score(self, attempt):
            attempt.transcript.note("Looked up 3 words.")
            return Score(1.0)

    attempt = Attempt.scripted(Task("t", "Spell.", Spelling()), None, CommandResult(0, "", ""), "yes")
    await Grader().grade(attempt)
    assert attempt.transcript.steps == ["Called Spelling.score.", "Looked up 3 words."]


@pytest.mark.parametrize(
    ("row", "script", "said"),
    [
        (0, "true", "Expected [basket.txt engine.txt garden.txt], and found [basket.txt garden.txt].\n"),
        (0, "echo x | tee garden.txt > engine.txt", "garden.txt was changed.\n"),
        (0, "echo x > engine.txt", "garden.txt engine.txt differ"),
        (1, "rm *", "Expected [basket.txt], and found [].\n"),
        (2, "touch apple", "apple is not a folder.\n"),
        (3, "echo x > island.txt", "island.txt is not an empty file.\n"),
    ],
)
def test_the_quickstarts_verifiers_say_what_was_wrong(tmp_path, row, script, said):
    task = read_lines(REPOSITORY / "examples/chores/train.jsonl")[row]

    def verify_after(work, folder):
        folder.mkdir()
        for name, text in task["files"].items():
            (folder / name).write_text(text)
        subprocess.run(["sh", "-c", work], cwd=folder, check=True)
        return subprocess.run(["sh", "-c", task["verifier"]], cwd=folder, capture_output=True, text=True)

    wrong = verify_after(script, tmp_path / "wrong")
    solved = verify_after(task["solution"], tmp_path / "solved")
    assert wrong.returncode == 1 and wrong.stdout.startswith(said)
    assert (solved.returncode, solved.stdout) == (0, "")
