import asyncio

import pytest

from longrein import Attempt, Solution, Task
from longrein.sandboxes.sandbox import CommandResult
from longrein.tasks import maths
from longrein.tasks.grading import Grader


async def graded(ground_truth, reply):
    solution = Solution(reply=f"\\boxed{{{ground_truth}}}")
    task = Task("t", "", maths.MathVerifier(), metadata={"ground_truth": ground_truth}, solution=solution)
    return await Grader().grade(Attempt.scripted(task, None, CommandResult(0, "", ""), reply))


@pytest.mark.parametrize(
    ("ground_truth", "reply", "reward"),
    [
        ("72", "She sold 48 / 2 = 24 in May.\n#### 72", 1),
        ("8", "It costs $5 + $3, so the answer is $9$ less 1.\n#### 8", 1),
        ("1200", "#### $1,200.", 1),
        ("72", "It could be 72.\n#### 71", 0),
        ("42", "#### 1. Add them\nThat gives 42.", 1),
        ("42", "#### 7\nNo, it is \\boxed{42}.", 1),
        ("42", "\\boxed{42}\n###### x", 1),
        ("2\\sqrt{3}", "**Answer:** \\sqrt{12}", 1),
        ("2", "Answer: 2\\sqrt{3}", 0),
        ("\\frac{1}{2}", "So $x = \\boxed{0.5}$.", 1),
        ("$(x+1)^2$", "\\boxed{x^2 + 2x + 1}", 1),
        ("[1, 2)", "\\boxed{[1, 2]}", 0),
        ("\\text{Evelyn}", "\\boxed{\\text{Evelyn}}", 1),
        (1e-3, "\\boxed{\\frac{1}{1000}}", 1),
        ('["15"]', "It is 15.", 1),
        ("2", "\\boxed{1} or \\boxed{2}", 0),
        ("2", "#### 1, 2", 0),
        ("18", "#### 1. $16-3-4=9$\nShe sells them for 2 each.\nThe final answer is 18.", 1),
        ("9", "#### 1. $16-3-4=9$\nShe sells them for 2 each.\nThe final answer is 18.", 0),
        ("8", "It is $9$ less 1.\n#### 8\nI hope that helps.", 1),
        ("5", "\\boxed{5}\n\nAnswer: 5 km/h", 1),
        ("5", "\\boxed{5}\nAnswer: (B) 5", 1),
        ("5", "Answer: **5** ✅", 1),
        ("18", "Answer: 18 (9*2)", 1),
        ("0", "", 0),
    ],
)
async def test_the_final_answer_is_compared_by_its_value(ground_truth, reply, reward):
    verdict = await graded(ground_truth, reply)
    assert (verdict.score.total, verdict.broke_verifier) == (reward, False), verdict.score.log


async def test_an_answer_that_never_finishes_scores_0_and_harms_no_other(monkeypatch):
    monkeypatch.setattr(maths, "CPU_SECONDS", 1)
    endless, right = await asyncio.gather(graded("4", "\\boxed{9^{9^{9^{9}}}}"), graded("4", "4"))
    assert (endless.score.total, endless.broke_verifier) == (0, True)
    assert "more than 1 s of CPU" in endless.score.log
    assert right.score.total == 1
