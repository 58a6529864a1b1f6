"""Starting the parts that the commands share. Each is owned by the caller's exit stack."""

import itertools
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from starlette.routing import BaseRoute

from longrein.engines.clients.base import engine_session
from longrein.engines.config import KEY_VARIABLE, Engine
from longrein.engines.pool import EngineLaunch, EnginePool
from longrein.engines.router import EngineState, Router
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.engines.weight_sync.base import WeightReceiver
from longrein.gateway.app import create_app
from longrein.gateway.completion import Gateway
from longrein.gateway.episodes import AdjustSettings, EpisodeRegistry
from longrein.gateway.metrics import GatewayMetrics
from longrein.gateway.policies import OnePolicy, Policies, ServedPolicy
from longrein.models.files import ModelFiles
from longrein.redaction.masking import hide_environment
from longrein.runtime.extras import require
from longrein.runtime.http import listen, listen_at, serving, url_of
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.sandboxes.base import GATEWAY_SOCKET
from longrein.tokenizer_alignment.chat_model import ChatModel, read_tokenizer
from longrein.trainer.algorithms.recipe import Experts
from longrein.trainer.config import BackendConfig, TrainerConfig
from longrein.trainer.layouts import experts_of
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import Outcome
from longrein.types.errors import LongreinError
from longrein.weights.dequantize import dequantized


def trainable(name: str, config: BackendConfig, *, teaches: bool = False) -> ModelFiles:
    """The model in bf16. A layout that cannot split it is refused before its weights are fetched."""
    if config.backend == "megatron":
        require("mbridge", "megatron", "The Megatron backend")
    check_trainable(name, config, teaches=teaches)
    return dequantized(ModelFiles.find(name, weights=True))


def check_trainable(name: str, config: BackendConfig, *, teaches: bool = False) -> None:
    config.check_layout(model := ModelFiles.find(name, weights=False).text_config)
    if isinstance(config, TrainerConfig) and config.experts != Experts() and not (teaches or experts_of(model)):
        raise LongreinError(f"{name} has no experts. Remove [trainer.experts].")


def teacher_of(config: TrainerConfig, student: ModelFiles) -> str | None:
    if config.teacher is None:
        return None
    check_vocabulary(ModelFiles.find(config.teacher.model, weights=False), student, "the student")
    return str(trainable(config.teacher.model, config, teaches=True).folder)


def check_vocabulary(model: ModelFiles, other: ModelFiles, name: str) -> None:
    """That the model can score the other's token ids."""
    ours, theirs = (read_tokenizer(each).get_vocab().items() for each in (model, other))
    if differing := theirs - ours:
        raise LongreinError(
            f"{model.folder} has another vocabulary than {name}: {min(differing)[0]!r} is not the same token. Use a "
            "model of the same family."
        )


async def start_fleet(
    stack: AsyncExitStack,
    config: Engine,
    launches: Callable[[str], Awaitable[list[EngineLaunch]]],
    supply: WeightReceiver | None,
) -> EnginePool:
    """`launches` gets the engines' key, unless the config names running ones. This does not wait for them."""
    key = os.environ.get(KEY_VARIABLE) or ("" if config.urls else f"lr-engine-{secrets.token_urlsafe(24)}")
    session = await stack.enter_async_context(engine_session())

    @asynccontextmanager
    async def attach(url: str) -> AsyncIterator[list[SidecarClient]]:
        yield [SidecarClient(session, url, key)]

    attached: list[EngineLaunch] = [partial(attach, url) for url in config.urls]
    fleet = EnginePool(config, key, attached or await launches(key), supply)
    await stack.enter_async_context(background_task(fleet.run()))
    return fleet


async def local_launches(
    stack: AsyncExitStack, config: Engine, files: ModelFiles, run: RunFolder, key: str, seed: int, env: dict[str, str]
) -> list[EngineLaunch]:
    if config.shape[0] > 1:
        raise LongreinError("An engine on several nodes needs a [cluster].")
    session, seeds = await stack.enter_async_context(engine_session()), itertools.count(seed)

    @asynccontextmanager
    async def launch(number: int) -> AsyncIterator[list[SidecarClient]]:
        name, seed = f"engine-{number}" if config.replicas > 1 else "engine", next(seeds) % 2**32
        scratch, log, own = run.scratch / name, run.logs / f"{name}.log", config.replica(number)
        with listen("127.0.0.1", 0) as listener:
            async with hosting(own, files, listener, key=key, scratch=scratch, log=log, seed=seed, env=env):
                yield [SidecarClient(session, url_of(listener), key)]

    return [partial(launch, number) for number in range(config.replicas)]


async def router_of(stack: AsyncExitStack, fleet: EnginePool, *, keeps_kv: bool = False) -> Router:
    await fleet.wait_for(None, everyone=True)
    session = await stack.enter_async_context(engine_session())
    router = Router(session, fleet.key, fleet.states, supervised=True, keeps_kv=keeps_kv)
    await stack.enter_async_context(fleet.subscribed(router.announce))
    return router


def note_engines(run: RunFolder, states: Sequence[EngineState], *, keeps_kv: bool) -> None:
    """An audit needs to know how exact they are."""
    record = run.record()
    dtypes = tuple(sorted({*record.engine_dtypes, *(state.dtype for state in states)}))
    kept, truncated = record.kv_kept or keeps_kv, record.logprobs_truncated or any(s.api == "vllm" for s in states)
    run.write_record(replace(record, engine_dtypes=dtypes, kv_kept=kept, logprobs_truncated=truncated))


def served(run: RunFolder, model: ChatModel, engines: Router, hosted: tuple[str, int] | None = None) -> ServedPolicy:
    """The folder's own model. `hosted` is a litellm model and its context window, in place of engines."""
    note_engines(run, engines.states, keeps_kv=engines.keeps_kv)
    source, (hosted_model, context_length) = run.record().model, hosted or (None, engines.context_length)
    name = run.policy or (Path(source).name if Path(source).is_absolute() else source)
    return ServedPolicy(run.policy_id, name, model, context_length, engines, hosted_model)


def one_policy(run: RunFolder, model: ChatModel, engines: Router) -> OnePolicy:
    return OnePolicy(served(run, model, engines))


async def start_gateway(
    stack: AsyncExitStack,
    run: RunFolder,
    policies: Policies,
    listener: socket.socket,
    *,
    any_key: bool = False,
    routes: Sequence[BaseRoute] = (),
    adjust_settings: AdjustSettings | None = None,
) -> Gateway:
    """`routes` are served beside its own."""
    hide_environment()
    episodes = EpisodeRegistry(
        stack.enter_context(TrajectoryWriter(run.trajectories / "gateway-0.sqlite")),
        run.record().history,
        adjust_settings,
    )
    gateway = Gateway(url_of(listener), policies, episodes, GatewayMetrics())
    app = create_app(gateway, admin_key=run.admin_key(), any_key=any_key)
    app.routes.extend(routes)
    await stack.enter_async_context(serving(app, listener))
    run.announce(url_of(listener))
    return gateway


async def fail_abandoned(episodes: EpisodeRegistry, cause: str) -> None:
    """Their agents are gone, or have seen a call fail that was no doing of theirs."""
    for abandoned in [*episodes.live, *episodes.closed]:
        await episodes.finish(abandoned, Outcome(fault=cause))


async def offer_to_sandboxes(stack: AsyncExitStack, gateway: Gateway) -> Path:
    """Serves the model routes alone on a Unix socket, and gives the folder for a sandbox to mount."""
    # Any user inside a sandbox may connect. The private parent keeps the host's other users out.
    folder = stack.enter_context(temporary_folder()) / "gateway"
    folder.mkdir()
    folder.chmod(0o755)
    listener = stack.enter_context(listen_at(folder / GATEWAY_SOCKET))
    await stack.enter_async_context(serving(create_app(gateway, admin_key=None), listener))
    return folder
