"""Starting a run's gateway, and offering it to sandboxes."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.routing import BaseRoute

from longrein.engines.config import HostedEngine
from longrein.engines.router import Router
from longrein.gateway.app import create_app
from longrein.gateway.completion import Gateway
from longrein.gateway.episodes import AdjustSettings, EpisodeRegistry
from longrein.gateway.hosted_policy import HostedPolicy
from longrein.gateway.metrics import GatewayMetrics
from longrein.gateway.policies import NamedPolicies, OnePolicy, Policies, ServedPolicy
from longrein.gateway.token_policy import TokenPolicy
from longrein.orchestrator.engines import note_engines
from longrein.orchestrator.policy_config import PolicyConfig
from longrein.redaction.masking import hide_environment
from longrein.runtime.http import listen_at, serving, url_of
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import Outcome


def token_policy(folder: PolicyFolder, model: ChatModel, engines: Router) -> TokenPolicy:
    """Describe a policy on our own engines to the gateway."""
    note_engines(folder, engines.states, keeps_kv=engines.keeps_kv)
    return TokenPolicy(
        id=folder.id, name=served_name(folder), model=model, context_length=engines.context_length, engines=engines
    )


def hosted_policy(folder: PolicyFolder, config: PolicyConfig) -> HostedPolicy:
    """Describe a policy that someone else hosts to the gateway."""
    assert isinstance(config.engine, HostedEngine)
    return HostedPolicy(
        id=folder.id, name=served_name(folder), litellm_model=config.model, context_length=config.engine.context_window
    )


def gateway_policies(served: Sequence[ServedPolicy]) -> Policies:
    """Have each of several policies answer to its name, or a single one to every name."""
    return NamedPolicies(served) if len(served) > 1 else OnePolicy(served[0])


def served_name(folder: PolicyFolder) -> str:
    """Return what replies call a policy: its name in `[policies]`, or else its model's name."""
    if folder.named:
        return folder.id
    model = folder.record().model
    return Path(model).name if Path(model).is_absolute() else model


def one_policy(run: RunFolder, model: ChatModel, engines: Router) -> OnePolicy:
    """Describe a server's only model to the gateway, which then answers to every model name."""
    return OnePolicy(token_policy(run.policy(), model, engines))


@asynccontextmanager
async def running_gateway(
    run: RunFolder,
    policies: Policies,
    listener: socket.socket,
    *,
    any_key: bool = False,
    routes: Sequence[BaseRoute] = (),
    adjust_settings: AdjustSettings | None = None,
) -> AsyncIterator[Gateway]:
    """Serve a gateway that stores its episodes in the run's folder. `routes` are served beside its own."""
    hide_environment()
    with TrajectoryWriter(run.trajectories / "gateway-0.sqlite") as writer:
        episodes = EpisodeRegistry(writer, run.record().history, adjust_settings)
        gateway = Gateway(url=url_of(listener), policies=policies, episodes=episodes, metrics=GatewayMetrics())
        app = create_app(gateway, admin_key=run.admin_key(), any_key=any_key)
        app.routes.extend(routes)
        async with serving(app, listener):
            run.announce(url_of(listener))
            yield gateway


@asynccontextmanager
async def sandbox_socket(gateway: Gateway) -> AsyncIterator[Path]:
    """Serve the model routes alone on a Unix socket, and yield its path. Sandboxes reach it over their streams."""
    with temporary_folder() as private_folder:
        path = private_folder / "model.sock"
        with listen_at(path) as listener:
            async with serving(create_app(gateway, admin_key=None), listener):
                yield path


async def fail_abandoned(episodes: EpisodeRegistry, cause: str) -> None:
    """End the episodes that an earlier process left unfinished, as faults.

    Their agents are gone, or have seen a call fail that was no doing of theirs.
    """
    for episode_id in [*episodes.live, *episodes.closed]:
        await episodes.finish(episode_id, Outcome(fault=cause))
