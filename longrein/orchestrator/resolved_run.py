"""Everything that can be checked before the long work of `train` and `eval`, and then the rollout it allows."""

import asyncio
import socket
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from longrein.config.plugins import find
from longrein.engines.clients.base import engine_session
from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch
from longrein.engines.router import Router
from longrein.gateway.client import GatewayClient
from longrein.gateway.completion import Gateway
from longrein.gateway.episodes import EpisodeRegistry
from longrein.gateway.policies import NamedPolicies, OnePolicy
from longrein.harnesses import env_agent
from longrein.harnesses.base import AnyHarness, Harness
from longrein.orchestrator.checkpoints import on_this_machine
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.manifest import Claim
from longrein.orchestrator.parts import (
    fail_abandoned,
    local_launches,
    offer_to_sandboxes,
    router_of,
    served,
    start_gateway,
)
from longrein.orchestrator.policy_runtime import Fleets
from longrein.orchestrator.preparation import harness_for, prepare_harness, private_files
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.rollout.agents import Agent, FunctionAgent, SandboxedAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.online import with_run_settings
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.worker import LocalEpisodeWorker
from longrein.runtime.http import listen
from longrein.runtime.processes import torch_environment
from longrein.runtime.run_folder import Command, RunFolder
from longrein.sandboxes.base import Sandboxes
from longrein.tasks.task import Task
from longrein.trainer.client import Trainer, start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob


@dataclass(frozen=True)
class ResolvedRun:
    config: RunConfig
    policies: dict[str | None, ResolvedPolicy]
    sandboxes: Sandboxes | None
    listener: socket.socket
    harness: AnyHarness | None

    @classmethod
    async def check(cls, stack: AsyncExitStack, config: RunConfig, tasks: list[Task], *, training: bool) -> Self:
        """The quick checks come first, and downloads last."""
        listener = stack.enter_context(listen(config.gateway.host, config.gateway.port))
        config.telemetry.check()
        listen(config.telemetry.host, config.telemetry.port).close()  # It is taken once the folder is claimed.
        here = not (training and config.cluster)  # Each node of a cluster checks what it needs itself.
        checked = [
            ResolvedPolicy.check(stack, *each, training=training, here=here) for each in config.each_policy.items()
        ]
        harness = harness_for(config, tasks)
        private = private_files(config, tasks)
        sandboxes = await prepare_harness(harness, config.sandbox, tasks, private) if harness and here else None
        policies = {each.name: await asyncio.to_thread(each.with_weights) for each in checked}
        return cls(config, policies, sandboxes, listener, harness)

    def claim(self, run: RunFolder, command: Command) -> Claim:
        claim = Claim(run)
        if self.config.policies:
            claim.take_policies(command, self.config.policies, self.config.history)
        for name, each in self.policies.items():
            files = None if name and each.hosted else each.files
            claim.take_model(command, each.config.model, files, each.model, self.config.history, name)
        claim.take_config(self.config)
        return claim


@dataclass(frozen=True)
class LocalLauncher:
    """A run whose parts are all on this machine."""

    plan: ResolvedRun
    run: RunFolder

    @property
    def _env(self) -> dict[str, str]:
        policies = self.plan.policies.values()
        engines = {each.fleet: each.config.engine for each in policies if not each.hosted}.values()
        replicas = sum(engine.replicas for engine in engines if not (engine.url or engine.colocate))
        sharers = replicas + sum(each.trainer.ranks for each in policies if each.trainer)
        return torch_environment(sharers) if self.run.record().command == "train" or len(engines) > 1 else {}

    async def launches(
        self, stack: AsyncExitStack, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> list[EngineLaunch]:
        return await local_launches(stack, engine, policy.files, self.run.of(policy.name), key, seed, self._env)

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]:
        if job.checkpoint:
            job = replace(job, checkpoint=str(on_this_machine(Path(job.checkpoint), self.run.scratch / "resumed")))
        return start_trainer(config, job, self._env)

    async def start_rollout(
        self, stack: AsyncExitStack, fleets: Fleets
    ) -> tuple[EpisodeRunner | None, EpisodeRegistry]:
        plan, config, answering = self.plan, self.plan.config, []
        for name, policy in plan.policies.items():
            if policy.hosted:
                router = Router(await stack.enter_async_context(engine_session()), "", [])
            else:
                router = await router_of(stack, fleets.serving[name], keeps_kv=policy.config.engine.kv == "keep")
            answering.append(served(self.run.of(name), policy.model, router, policy.hosted))
        policies = NamedPolicies(answering) if answering[1:] else OnePolicy(answering[0])
        adjust = partial(with_run_settings, config.rollout) if config.online else None
        gateway = await start_gateway(stack, self.run, policies, plan.listener, adjust_settings=adjust)
        if not config.online:  # There, the agents are someone else's, and are still running.
            await fail_abandoned(gateway.episodes, "The run was stopped.")
        if plan.harness is None:
            return None, gateway.episodes
        return await start_runner(
            stack, plan.harness, plan.sandboxes, config.rollout, gateway, self.run
        ), gateway.episodes


async def start_runner(
    stack: AsyncExitStack,
    harness: AnyHarness,
    sandboxes: Sandboxes | None,
    config: RolloutConfig,
    gateway: Gateway,
    run: RunFolder,
) -> EpisodeRunner:
    address = gateway.url, run.admin_key(), await offer_to_sandboxes(stack, gateway), gateway.context_length
    return EpisodeRunner(config, harness, await local_player(stack, harness, sandboxes, config, *address))


async def local_player(
    stack: AsyncExitStack,
    harness: AnyHarness,
    sandboxes: Sandboxes | None,
    config: RolloutConfig,
    gateway_url: str,
    admin_key: str,
    sockets: Path,
    context_length: int,
) -> LocalEpisodeWorker:
    agent: Agent
    if isinstance(harness, Harness) and sandboxes is not None:
        agent = SandboxedAgent(harness, sandboxes, sockets, context_length)
    else:
        agent = FunctionAgent(find(harness.entry_points, harness.kind))
    session = await stack.enter_async_context(engine_session())
    return LocalEpisodeWorker(
        config, agent, GatewayClient(session, gateway_url, admin_key), FunctionAgent(env_agent.play)
    )
