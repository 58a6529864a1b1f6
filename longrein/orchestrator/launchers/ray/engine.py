"""An engine on a cluster: a host on each of its nodes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp

from longrein.config.base import table_of
from longrein.engines.config import Engine
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.orchestrator.launchers.ray.actors import ServiceActor, actor, answer, started
from longrein.runtime.files import remove
from longrein.runtime.http import listen, url_of
from longrein.weights.dequantize import dequantized


class EngineNode(ServiceActor):
    async def open(self, stack: AsyncExitStack, *arguments: Any) -> str:
        table, model, key, seed, number, leads = arguments
        config = Engine.model_validate(self.localised(table))
        config.check()
        files = await asyncio.to_thread(lambda: dequantized(ModelFiles.find(model, weights=True)))
        # The engine reloads from one path on all its nodes.
        scratch, log = self.folder / f"engine-{number}", self.folder / "logs" / f"engine-{number}.log"
        stack.callback(remove, scratch)
        listener = stack.enter_context(listen(self.address, 0))
        await stack.enter_async_context(
            hosting(config, files, listener, key=key, scratch=scratch, log=log, seed=seed, leads=leads)
        )
        return url_of(listener)


@asynccontextmanager
async def engine_on(
    nodes: list[dict[str, Any]],
    kit: Any,
    session: aiohttp.ClientSession,
    config: Engine,
    model: str,
    key: str,
    seed: int,
    number: int,
) -> AsyncIterator[list[SidecarClient]]:
    """`nodes` has Ray's options for the actor on each."""
    name, hosts = f"engine {number}", []
    async with AsyncExitStack() as stack:
        handles = [await stack.enter_async_context(actor(EngineNode, kit, options)) for options in nodes]
        first = await answer(handles[0].place.remote(), name)
        for index, handle in enumerate(handles):
            own = config.on_node(index, f"{first.address}:{first.free_port}") if len(nodes) > 1 else config
            arguments = table_of(own), model, key, seed, number, index == 0
            hosts.append(
                SidecarClient(session, await stack.enter_async_context(started(handle, name, *arguments)), key)
            )
        yield hosts
