"""Real episodes of any tasks and harness, against a scripted model, and a real training step on them."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from longrein.harnesses.base import AnyHarness
from longrein.orchestrator.local_rollout import local_runner
from longrein.orchestrator.preparation import prepare_harness
from longrein.rollout.config import RolloutConfig
from longrein.sandboxes.base import SandboxConfig
from longrein.tasks.suite import TaskSuite
from longrein.trainer.client import start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from tests.support.commands import REPOSITORY

SHELL_AGENT = {
    "command": ["{python}", "{files}/agent.py"],
    "files": [REPOSITORY / "tests/support/agent.py"],
    "stdin": "{prompt}",
}


def tasks_of(**table):
    return TaskSuite.model_validate(table).chosen()


@asynccontextmanager
async def runner_on(rig, tasks, harness=SHELL_AGENT, sandbox=None, **rollout):
    async with AsyncExitStack() as stack:
        harness = AnyHarness.model_validate(harness)
        sandboxes = await prepare_harness(
            harness, SandboxConfig.model_validate(sandbox or {"kind": "bubblewrap"}), tasks
        )
        yield await stack.enter_async_context(
            local_runner(harness, sandboxes, RolloutConfig(**{"retries": 0} | rollout), rig.gateway, rig.run)
        )


async def run_commands(rig, runner, task, *commands, fence="bash"):
    """The model runs these in turn. Gives the score, if there is one, and the episode as it is stored."""
    rig.replies[:] = [f"```{fence}\n{command}\n```" for command in commands]
    scored = await runner.run(task, temperature=1.0, group="g")
    episodes = await rig.gateway.episodes.writer.read(lambda stored: list(stored.episodes()))
    return scored, episodes[-1].outcome


async def train_step(rig, model, group):
    config = TrainerConfig.model_validate({"env": {"CUDA_VISIBLE_DEVICES": ""}, "micro_batch_tokens": 8192})
    async with (
        start_trainer(config, TrainJob(run_dir=str(rig.run.path), model=str(model)), {}) as trainer,
        asyncio.timeout(600),
    ):
        return (await trainer.step(1, [tuple(scored.ref for scored in group)])).metrics
