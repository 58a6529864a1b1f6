"""Running episodes on this machine, against a gateway that is already serving."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from longrein.config.plugins import find
from longrein.gateway.client import GatewayClient
from longrein.gateway.completion import Gateway
from longrein.harnesses import env_agent
from longrein.harnesses.base import AnyHarness, Harness
from longrein.orchestrator.gateway_server import sandbox_socket
from longrein.rollout.agents import Agent, FunctionAgent, SandboxedAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.worker import LocalEpisodeWorker
from longrein.runtime.run_folder import RunFolder
from longrein.sandboxes.factory import SandboxFactory


@asynccontextmanager
async def local_runner(
    harness: AnyHarness, sandboxes: SandboxFactory | None, config: RolloutConfig, gateway: Gateway, run: RunFolder
) -> AsyncIterator[EpisodeRunner]:
    """Yield a runner whose episodes run here, and call a gateway in this process."""
    async with (
        sandbox_socket(gateway) as model_socket,
        local_worker(
            harness, sandboxes, config, gateway.url, run.admin_key(), model_socket, gateway.context_length
        ) as worker,
    ):
        yield EpisodeRunner(config, harness, worker)


@asynccontextmanager
async def local_worker(
    harness: AnyHarness,
    sandboxes: SandboxFactory | None,
    config: RolloutConfig,
    gateway_url: str,
    admin_key: str,
    model_socket: Path,
    context_length: int,
) -> AsyncIterator[LocalEpisodeWorker]:
    """Yield a worker that runs the harness here: in a sandbox, or in this process if it is a function."""
    agent: Agent
    if isinstance(harness, Harness) and sandboxes is not None:
        agent = SandboxedAgent(harness, sandboxes, model_socket, context_length)
    else:
        agent = FunctionAgent(find(harness.entry_points, harness.kind))
    async with GatewayClient(gateway_url, admin_key) as gateway:
        yield LocalEpisodeWorker(config, agent, gateway, FunctionAgent(env_agent.run_env_episode))
