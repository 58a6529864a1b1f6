"""A task's sandbox from its start to its score, whoever does the work in between."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path

from longrein.core.errors import Fault
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.bundles import Bundle
from longrein.sandboxes.sandbox import Sandbox, SandboxError, our_doing
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.task import Attempt, Score, Task
from longrein.tasks.verifiers import as_score


def specs_of(tasks: Collection[Task]) -> list[SandboxSpec]:
    return [spec for task in tasks for spec in (task.sandbox, task.verifier_sandbox) if spec is not None]


@asynccontextmanager
async def staged(
    sandboxes: Sandboxes, task: Task, bundles: Collection[Bundle] = (), gateway: Path | None = None
) -> AsyncIterator[Sandbox]:
    """Ready for an agent."""
    async with sandboxes.open(task.sandbox, bundles=bundles, gateway=gateway) as sandbox:
        try:
            async with asyncio.timeout(sandboxes.setup_timeout):
                with our_doing("The task's sandbox cannot be set up"):
                    await sandbox.enter_phase("agent")
                    await sandbox.write(task.files, user=task.sandbox.user)
                    if task.setup is not None:
                        await task.setup(sandbox)
        except TimeoutError as error:
            raise Fault(
                f"The task's set-up took more than sandbox.setup_timeout, {sandboxes.setup_timeout:g} s."
            ) from error
        yield sandbox


async def grade(attempt: Attempt) -> Score:
    assert attempt.task.verifier is not None
    try:
        if attempt.sandbox is not None and attempt.task.verifier_sandbox is None:
            await attempt.sandbox.enter_phase("verifier")
        return as_score(await attempt.task.verifier.score(attempt), "The verifier")
    except SandboxError as error:
        return Score(0.0, log=str(error))
