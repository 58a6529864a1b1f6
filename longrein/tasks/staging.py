"""A task's sandbox, made ready for an agent, or for a script in its place."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from longrein.sandboxes.bundles import Bundle
from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.sandbox import Sandbox, as_fault
from longrein.sandboxes.services import HostServices
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.task import Attempt, Solution, Task
from longrein.types.errors import Fault


def specs_of(tasks: Collection[Task]) -> list[SandboxSpec]:
    """Return the specs of all the sandboxes that these tasks can open."""
    return [spec for task in tasks for spec in (task.sandbox, task.verifier_sandbox) if spec is not None]


@asynccontextmanager
async def staged(
    sandboxes: SandboxFactory,
    task: Task,
    bundles: Collection[Bundle] = (),
    services: HostServices | None = None,
    *,
    ahead: bool = False,
) -> AsyncIterator[Sandbox]:
    """Open a task's sandbox with its files written and its set-up done, ready for an agent.

    `ahead` is passed on to `SandboxFactory.open`.
    """
    async with sandboxes.open(task.sandbox, bundles=bundles, services=services, ahead=ahead) as sandbox:
        try:
            async with asyncio.timeout(sandboxes.config.setup_timeout):
                with as_fault("The task's sandbox cannot be set up"):
                    await sandbox.enter_phase("agent")
                    await sandbox.write(task.files, user=task.sandbox.user)
                    if task.setup is not None:
                        await task.setup(sandbox)
        except TimeoutError as error:
            raise Fault(
                f"The task's set-up took more than sandbox.setup_timeout, {sandboxes.config.setup_timeout:g} s."
            ) from error
        yield sandbox


@asynccontextmanager
async def scripted_attempt(
    sandboxes: SandboxFactory, task: Task, script: Solution, timeout: float, bundles: Collection[Bundle] = ()
) -> AsyncIterator[Attempt]:
    """Run a script where the agent would run, and yield the attempt that it leaves."""
    async with staged(sandboxes, task, bundles) as sandbox:
        with as_fault("A script cannot be run in the task's sandbox"):
            await sandbox.write(script.files, user="root" if task.sandbox.user else None)
            command = ["sh", "-c", script.command]
            result = await sandbox.run(command, timeout=timeout, env=script.env, user=task.sandbox.user)
        yield Attempt.scripted(task, sandbox, result, script.reply, sandboxes)
