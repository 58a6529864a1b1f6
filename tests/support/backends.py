"""A fixture that runs a test on each kind of sandbox, and grading with a script in the agent's place."""

import re

import pytest

from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.grading import Grader
from longrein.tasks.staging import scripted_attempt
from longrein.tasks.task import Solution, Task
from longrein.tasks.verifiers import VerifierConfig
from tests.support.commands import REPOSITORY
from tests.support.real import IMAGE


@pytest.fixture(params=["bubblewrap", pytest.param("docker", marks=pytest.mark.real(area="tasks"))])
def sandbox_table(request):
    if request.param == "bubblewrap":
        return {"kind": "bubblewrap"}
    request.getfixturevalue("docker_daemon")
    return {"kind": "docker", "image": IMAGE}


@pytest.fixture
async def sandboxes(sandbox_table):
    return await SandboxFactory.create(SandboxConfig.model_validate(sandbox_table), [Task("", "").sandbox])


def piped_provider(folder):
    """Write the manual's example of a sandbox provider into a folder, and give its path."""
    page = REPOSITORY / "docs/how-to/write-a-sandbox-provider.md"
    path = folder / "piped.py"
    path.write_text(re.search(r"(?s)```python\n(# piped.py.*?)```", page.read_text())[1])
    return path


def task_with(verifier, prompt="Do it.", solution=None, **fields):
    built = VerifierConfig.model_validate(verifier).build()
    return Task("t", prompt, built, solution=solution and Solution(solution), **fields)


async def graded(sandboxes, task, command, *, reply="", bundles=(), grader=None):
    async with scripted_attempt(sandboxes, task, Solution(command, reply=reply), 60, bundles) as attempt:
        return await (grader or Grader()).grade(attempt)


async def reward(sandboxes, task, command, **options):
    return (await graded(sandboxes, task, command, **options)).score.total
