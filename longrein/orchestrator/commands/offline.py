"""What `sft`, `reward` and `replay` share: one policy, with a trainer on this machine and no engine."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from longrein.orchestrator.policy_runtime import PolicyRuntime, PolicyRuntimes
from longrein.orchestrator.run import Run
from longrein.orchestrator.state import Phase
from longrein.runtime.processes import torch_environment
from longrein.trainer.client import start_trainer
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import TrainJob


@asynccontextmanager
async def offline_policy(run: Run, config: BackendConfig, job: TrainJob) -> AsyncIterator[PolicyRuntimes]:
    """Start the job's trainer from the run's resume point, and commit the run once the trainer has accepted it."""
    folder = run.folder.policy()
    resume_point = run.resume_point
    job = replace(
        job, checkpoint=resume_point.trainer_state(folder), version=resume_point.checkpoint.version_of(folder.id)
    )
    run.state.phase = Phase.LOADING_MODEL
    async with start_trainer(config, job, torch_environment(config.ranks)) as trainer:
        await run.commit()
        yield PolicyRuntimes([PolicyRuntime(folder=folder, trainer=trainer)])
