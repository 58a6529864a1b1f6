"""A run whose engines, trainers and sandboxes are all on this machine."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from longrein.engines.config import Engine, HostedEngine
from longrein.engines.pool import EngineLaunch
from longrein.gateway.policies import ServedPolicy
from longrein.orchestrator.checkpoints import on_this_machine
from longrein.orchestrator.engines import local_engines, pool_router
from longrein.orchestrator.gateway_server import (
    fail_abandoned,
    gateway_policies,
    hosted_policy,
    running_gateway,
    token_policy,
)
from longrein.orchestrator.launchers.base import RolloutServices
from longrein.orchestrator.local_rollout import local_runner
from longrein.orchestrator.policy_runtime import PolicyRuntime, PolicyRuntimes
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.resolved_run import ResolvedRun
from longrein.rollout.online import with_run_settings
from longrein.runtime.processes import torch_environment
from longrein.runtime.run_folder import RunFolder
from longrein.trainer.client import Trainer, start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob


class LocalLauncher:
    """The launcher that starts everything as child processes, with the gateway in the controller's own process."""

    def __init__(self, resolved: ResolvedRun, folder: RunFolder) -> None:
        self._resolved = resolved
        self._folder = folder
        self._env = _torch_environment_for(resolved)

    @classmethod
    @asynccontextmanager
    async def open(cls, resolved: ResolvedRun, folder: RunFolder) -> AsyncIterator[Self]:
        """Yield a launcher for the run. Unlike a cluster's, it has nothing to join first."""
        yield cls(resolved, folder)

    def engines(
        self, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> AbstractAsyncContextManager[list[EngineLaunch]]:
        """Provide a policy's engines on this machine."""
        return local_engines(engine, policy.require_files(), self._folder.policy(policy.id), key, seed, self._env)

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]:
        """Start a policy's trainer on this machine."""
        if job.checkpoint:  # A cluster may have written it, into its own storage.
            download_to = self._folder.policy(job.policy).scratch / "resumed"
            job = replace(job, checkpoint=str(on_this_machine(Path(job.checkpoint), download_to)))
        return start_trainer(config, job, self._env)

    @asynccontextmanager
    async def rollout(self, policies: PolicyRuntimes) -> AsyncIterator[RolloutServices]:
        """Start the gateway, and what runs episodes, on this machine."""
        resolved = self._resolved
        async with AsyncExitStack() as stack:
            served = [await stack.enter_async_context(self._serve(policy)) for policy in policies]
            by_name = gateway_policies(served)
            adjust = partial(with_run_settings, resolved.config.rollout) if resolved.config.online else None
            gateway = await stack.enter_async_context(
                running_gateway(self._folder, by_name, resolved.listener, adjust_settings=adjust)
            )
            if not resolved.config.online:  # There, the agents are someone else's, and are still running.
                await fail_abandoned(gateway.episodes, "The run was stopped.")
            runner = None
            if resolved.harness is not None:
                runner = await stack.enter_async_context(
                    local_runner(resolved.harness, resolved.sandboxes, resolved.config.rollout, gateway, self._folder)
                )
            yield RolloutServices(episodes=gateway.episodes, runner=runner)

    @asynccontextmanager
    async def _serve(self, runtime: PolicyRuntime) -> AsyncIterator[ServedPolicy]:
        policy = self._resolved.policies[runtime.id]
        engine = policy.config.engine
        if isinstance(engine, HostedEngine):
            yield hosted_policy(runtime.folder, policy.config)
        else:
            assert runtime.pool is not None and policy.model is not None
            async with pool_router(runtime.pool, keeps_kv=engine.kv == "keep") as router:
                yield token_policy(runtime.folder, policy.model, router)


def _torch_environment_for(resolved: ResolvedRun) -> dict[str, str]:
    """Split this machine's cores among the engines and trainer ranks that compute at the same time."""
    has_trainer = any(policy.trainer for policy in resolved.policies.values())
    if not has_trainer and len(resolved.engine_groups) <= 1:
        return {}
    return torch_environment(resolved.torch_processes)
