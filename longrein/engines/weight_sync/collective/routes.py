"""The engine's side of a broadcast, as each API spells it."""

import asyncio
import json
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from typing_extensions import override

from longrein.engines.clients.base import EngineClient
from longrein.engines.weight_sync.collective.messages import Bucket, EngineGroup, Rendezvous
from longrein.types.errors import Fault


class BroadcastRoutes(ABC):
    """The routes by which one engine joins a rank's group and takes its broadcasts. Every call has a time-out."""

    def __init__(self, client: EngineClient, timeout: float) -> None:
        self._client = client
        self._timeout = timeout

    @staticmethod
    def of(client: EngineClient, timeout: float) -> "BroadcastRoutes":
        """Return the routes for the API that the engine speaks."""
        routes = _VllmRoutes if client.api == "vllm" else _SGLangRoutes
        return routes(client, timeout)

    async def join(self, group: EngineGroup, rendezvous: Rendezvous, *, replacing: EngineGroup | None) -> None:
        """Have the engine's workers join a group, and leave any that they were in with an earlier trainer."""
        request = {
            "master_address": rendezvous.host,
            "master_port": rendezvous.port,
            "rank_offset": 1,
            "world_size": 1 + group.workers,
            "group_name": group.name,
            "backend": rendezvous.backend,
            "timeout": self._timeout,  # SGLang has no such setting, and ignores it.
        }
        await self._join(request, replacing)

    @abstractmethod
    async def receive(self, group: EngineGroup, buckets: list[Bucket], version: int, *, keep_kv: bool) -> None:
        """Have the paused engine load each bucket as it is broadcast, and after the last call its weights `version`."""

    @abstractmethod
    async def _join(self, request: dict[str, Any], replacing: EngineGroup | None) -> None:
        """Send the request to join."""

    async def _post(self, route: str, body: dict[str, Any], *, broadcasts: int = 1) -> None:
        seconds = self._timeout * broadcasts
        try:
            async with asyncio.timeout(seconds):
                await self._client.call("POST", route, body)
        except TimeoutError:
            raise Fault(
                f"The engine at {self._client.url} did not answer {route} in {seconds:g} s. If it is only slow, raise "
                "trainer.weight_sync.timeout."
            ) from None


class _SGLangRoutes(BroadcastRoutes):
    @override
    async def receive(self, group: EngineGroup, buckets: list[Bucket], version: int, *, keep_kv: bool) -> None:
        await self._post("/begin_weight_update", {})
        for bucket in buckets:
            body = msgspec.structs.asdict(bucket)
            body |= {"group_name": group.name, "load_format": "flattened_bucket", "flush_cache": False}
            if bucket is buckets[-1]:
                body |= {"weight_version": str(version), "flush_cache": not keep_kv}
            await self._post("/update_weights_from_distributed", body)
        await self._post("/end_weight_update", {})

    @override
    async def _join(self, request: dict[str, Any], replacing: EngineGroup | None) -> None:
        if replacing is not None:
            await self._post("/destroy_weights_update_group", {"group_name": replacing.name})
        await self._post("/init_weights_update_group", request)


class _VllmRoutes(BroadcastRoutes):
    """vLLM's own NCCL route needs vLLM in the trainer's environment. So its workers run `longrein_collective.py`."""

    @override
    async def receive(self, group: EngineGroup, buckets: list[Bucket], version: int, *, keep_kv: bool) -> None:
        call = {"method": "longrein_receive_weights", "args": [msgspec.json.encode(buckets).decode()]}
        await self._post("/collective_rpc", call, broadcasts=len(buckets))
        await self._post("/update_weight_version", {"new_version": str(version)})

    @override
    async def _join(self, request: dict[str, Any], replacing: EngineGroup | None) -> None:
        await self._post("/collective_rpc", {"method": "longrein_join_group", "args": [json.dumps(request)]})
