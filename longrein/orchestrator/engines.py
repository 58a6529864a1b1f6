"""Starting a pool of inference engines, and a router in front of it."""

import itertools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from msgspec.structs import replace

from longrein.engines.clients.base import engine_session
from longrein.engines.config import KEY_VARIABLE, Engine
from longrein.engines.pool import EngineLaunch, EnginePool
from longrein.engines.router import EngineState, Router
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.engines.weight_sync.base import WeightReceiver
from longrein.models.files import ModelFiles
from longrein.runtime.http import listen, url_of
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import PolicyFolder
from longrein.types.errors import LongreinError

PlaceEngines = Callable[[str], AbstractAsyncContextManager[list[EngineLaunch]]]
"""Given the engines' key, reserves a place for each replica, and yields the functions that start them there."""


@asynccontextmanager
async def engine_pool(
    config: Engine, place_engines: PlaceEngines, receiver: WeightReceiver | None
) -> AsyncIterator[EnginePool]:
    """Keep a pool of engines running for the length of the block. It does not wait for them to load.

    If the config names running engines, the pool attaches to those, and `place_engines` is not called.
    """
    key = os.environ.get(KEY_VARIABLE, "")
    placement: AbstractAsyncContextManager[list[EngineLaunch]]
    if config.urls:
        placement = _running_engines(config.urls, key)
    else:
        key = key or f"lr-engine-{secrets.token_urlsafe(24)}"
        placement = place_engines(key)
    async with placement as launches:
        pool = EnginePool(config, key, launches, receiver)
        async with background_task(pool.run()):
            yield pool


@asynccontextmanager
async def _running_engines(urls: Sequence[str], key: str) -> AsyncIterator[list[EngineLaunch]]:
    async with engine_session() as session:

        @asynccontextmanager
        async def attach(url: str) -> AsyncIterator[list[SidecarClient]]:
            yield [SidecarClient(session, url, key)]

        yield [partial(attach, url) for url in urls]


@asynccontextmanager
async def local_engines(
    config: Engine, files: ModelFiles, folder: PolicyFolder, key: str, seed: int, env: dict[str, str]
) -> AsyncIterator[list[EngineLaunch]]:
    """Yield, for each replica, a function that starts it on this machine. Each start gets the next seed."""
    nodes, _ = config.shape
    if nodes > 1:
        raise LongreinError("An engine on several nodes needs a [cluster].")
    seeds = itertools.count(seed)
    async with engine_session() as session:

        @asynccontextmanager
        async def launch(number: int) -> AsyncIterator[list[SidecarClient]]:
            name = f"engine-{number}" if config.replicas > 1 else "engine"
            with listen("127.0.0.1", 0) as listener:
                async with hosting(
                    config.replica(number),
                    files,
                    listener,
                    key=key,
                    scratch=folder.scratch / name,
                    log=folder.logs / f"{name}.log",
                    seed=next(seeds) % 2**32,
                    env=env,
                ):
                    yield [SidecarClient(session, url_of(listener), key)]

        yield [partial(launch, number) for number in range(config.replicas)]


@asynccontextmanager
async def pool_router(pool: EnginePool, *, keeps_kv: bool = False) -> AsyncIterator[Router]:
    """Wait until every engine of the pool serves, and yield a router that the pool keeps informed."""
    await pool.wait_for(None, everyone=True)
    async with engine_session() as session:
        router = Router(session, pool.key, pool.states, supervised=True, keeps_kv=keeps_kv)
        async with pool.subscribed(router.announce):
            yield router


def note_engines(folder: PolicyFolder, states: Sequence[EngineState], *, keeps_kv: bool) -> None:
    """Record how exact a policy's engines are, which an audit needs to know."""
    record = folder.record()
    updated_record = replace(
        record,
        engine_dtypes=tuple(sorted({*record.engine_dtypes, *(state.dtype for state in states)})),
        kv_kept=record.kv_kept or keeps_kv,
        logprobs_truncated=record.logprobs_truncated or any(state.api == "vllm" for state in states),
    )
    folder.write_record(updated_record)
