"""What runs on an inference host: an engine, and a copy of its checkpoint that deltas patch."""

import asyncio
import functools
import secrets
import shutil
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import aiohttp
import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import EngineApi, EngineClient, engine_session
from longrein.engines.config import Engine
from longrein.engines.proof import CheckedLoader, WrongWeights, check_adapter, write_decoy
from longrein.models.files import ModelFiles
from longrein.runtime import storage
from longrein.runtime.files import remove
from longrein.runtime.http import bearer, could_be_web_page, listen, same_key, serving, url_of
from longrein.runtime.processes import background_task, child_process
from longrein.types.errors import Fault, LongreinError, ProcessLost
from longrein.types.versions import LoRAMetadata
from longrein.weights.codec import CorruptWeights
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE, WEIGHTS_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint

_PROBES = 5
WRONG_WEIGHTS_STATUS = 424


class HostStatus(msgspec.Struct):
    api: EngineApi
    engine_port: int
    boot: str
    """Another after each restart."""
    ready: bool = False
    staged: str | None = None
    """The checksum of the slot's copy on disk."""
    loaded: str | None = None
    """The checksum of what the engine holds. None while that is the model it started with."""


SlotName = Annotated[str, Query(pattern=r"^[\w-]*$")]


@dataclass
class _Slot:
    """One line of versions: the engine's own weights, or one of the adapters that it samples side by side."""

    folder: Path
    replica: LocalCheckpoint | None = None
    staged: str | None = None
    adapters: list[Path] = field(default_factory=list)
    """Those that are loaded, oldest first."""


class EngineSidecar:
    def __init__(
        self, engine: EngineClient, port: int, model: ModelFiles, folder: Path, *, leads: bool, spans_nodes: bool
    ) -> None:
        """Of an engine on several nodes, only the host that `leads` talks to it. The others keep its files."""
        self.status = HostStatus(engine.api, port, secrets.token_hex(4), ready=not leads)
        self._leads = leads
        self._fingerprint = functools.cache(model.fingerprint)
        self._engine = engine
        self._loader = CheckedLoader(engine, spans_nodes=spans_nodes)
        self._checked_adapters = set[frozenset[str]]()
        """The tensors' names of each kind of adapter that the engine has proved that it applies."""
        self._folder = folder
        self._slots = {"": _Slot(folder)}
        self._lock = asyncio.Lock()
        self._retired = asyncio.Queue[Path]()

    async def report(self, slot: SlotName = "") -> Any:
        staged = self._slots[slot].staged if slot in self._slots else None
        return msgspec.structs.asdict(self.status) | {"staged": staged}

    async def stage(
        self,
        kind: Literal["snapshot", "delta"],
        checksum: str,
        request: Request,
        url: str | None = None,
        slot: SlotName = "",
    ) -> None:
        """Takes a file, from the body or from `url`, into the copy on disk, while the engine goes on serving."""
        incoming = self._folder / "incoming"
        async with self._lock:
            with incoming.open("wb") as file:
                async for block in request.stream():
                    file.write(block)
            if url is not None:
                try:
                    await asyncio.to_thread(storage.download, url, incoming)
                except LongreinError as error:
                    raise CorruptWeights(str(error)) from error
            held = self._slots.setdefault(slot, _Slot(self._folder / "slots" / slot))
            try:
                await asyncio.to_thread(_absorb, held, kind, checksum, incoming)
            finally:
                remove(incoming)
            held.staged = checksum

    async def load(self, version: int, checksum: str, keep_kv: bool = False, slot: SlotName = "") -> dict[str, float]:
        async with self._lock:
            if slot:
                raise LongreinError("Only adapters can share an engine. Whole weights need one of their own.")
            replica = self._staged(slot, version, checksum).replica
            assert replica is not None
            self.status.loaded = checksum  # Even if it fails, as it may then hold a part of them.
            return {"pause_seconds": await self._loader.load(replica, version, keep_kv)}

    async def load_adapter(
        self,
        version: int,
        checksum: str,
        name: Annotated[str, Query(pattern=r"^[\w-]+$")],
        keep: int,
        request: Request,
        slot: SlotName = "",
    ) -> None:
        """Loads what is staged as the newest of the slot's `keep` adapters, with no pause. It takes `LoRAMetadata`."""
        async with self._lock:
            held = self._staged(slot, version, checksum)
            if self.status.loaded is not None:
                raise LongreinError("This engine holds another run's weights, and not its base model. Restart it.")
            adapter = msgspec.json.decode(await request.body(), type=LoRAMetadata)
            adapter.check_base(await asyncio.to_thread(self._fingerprint), "This engine's model")
            folder = await asyncio.to_thread(self._write_adapter, name, held, adapter.config)
            if self._leads:
                await self._engine.load_adapter(folder)
            await self._check_adapter(held, version, name, adapter.config)
            held.adapters.append(folder)
            while len(held.adapters) > keep:
                self._retired.put_nowait(held.adapters.pop(0))

    async def drop(self, slot: Annotated[str, Query(pattern=r"^[\w-]+$")]) -> None:
        """Forgets a slot. Replies that are under way end on its adapters."""
        async with self._lock:
            if held := self._slots.pop(slot, None):
                for folder in held.adapters:
                    self._retired.put_nowait(folder)
                await asyncio.to_thread(remove, held.folder)

    async def retire_adapters(self) -> None:
        while folder := await self._retired.get():
            if self._leads:
                await self._engine.unload_adapter(folder.name)
            await asyncio.to_thread(remove, folder)

    async def _check_adapter(self, slot: _Slot, version: int, name: str, config: dict[str, Any]) -> None:
        """Check the first adapter of each kind. Later ones have names and folders of their own, so none is stale."""
        assert slot.replica is not None
        tensors = frozenset(row[0] for row in slot.replica.rows())
        if tensors in self._checked_adapters:
            return
        unscaled = config | {"lora_alpha": config["r"]}
        decoy = await asyncio.to_thread(self._write_adapter, f"{name}-decoy", slot, unscaled)
        await asyncio.to_thread(write_decoy, decoy / ADAPTER_FILE)
        if self._leads:  # The other nodes keep their copy, which the engine reads when this one tells it to.
            await check_adapter(self._engine, version, name, decoy)
            await asyncio.to_thread(remove, decoy)
        self._checked_adapters.add(tensors)

    def _write_adapter(self, name: str, slot: _Slot, config: dict[str, Any]) -> Path:
        folder = self._folder / "adapters" / name
        folder.mkdir(parents=True)
        (folder / ADAPTER_CONFIG).write_bytes(msgspec.json.encode(config))
        shutil.copyfile(slot.folder / WEIGHTS_FILE, folder / ADAPTER_FILE)
        return folder

    def _staged(self, slot: str, version: int, checksum: str) -> _Slot:
        if slot not in self._slots or checksum != self._slots[slot].staged:
            raise CorruptWeights(f"Version {version} has not been staged on this host.")
        return self._slots[slot]


def _absorb(slot: _Slot, kind: str, checksum: str, incoming: Path) -> None:
    if kind == "snapshot":
        replica = LocalCheckpoint(incoming)
        if replica.checksum != checksum:
            raise CorruptWeights("The snapshot has the wrong checksum.")
        slot.folder.mkdir(parents=True, exist_ok=True)
        replica.path = incoming.replace(slot.folder / WEIGHTS_FILE)
        slot.replica = replica
    elif slot.replica is None:
        raise CorruptWeights("This host needs a snapshot before it can take deltas.")
    else:
        slot.replica.apply(incoming, checksum)


def _create_app(host: EngineSidecar, key: str) -> FastAPI:
    async def check_key(request: Request) -> None:
        if not same_key(bearer(request), key):
            raise HTTPException(401, "Wrong key.")
        if not key and could_be_web_page(request):
            raise HTTPException(403, "With no key, this host answers only programs that call it as localhost.")

    app = FastAPI(dependencies=[Depends(check_key)], openapi_url=None)
    app.add_exception_handler(LongreinError, lambda _, error: JSONResponse({"detail": str(error)}, 409))
    app.add_exception_handler(OSError, lambda _, error: JSONResponse({"detail": str(error)}, 507))
    app.add_exception_handler(CorruptWeights, lambda _, error: JSONResponse({"detail": str(error)}, 422))
    app.add_exception_handler(WrongWeights, lambda _, error: JSONResponse({"detail": str(error)}, WRONG_WEIGHTS_STATUS))
    app.put("/weights/{kind}")(host.stage)
    app.post("/weights/load")(host.load)
    app.post("/weights/adapter")(host.load_adapter)
    app.delete("/weights")(host.drop)
    app.get("/status")(host.report)
    return app


@asynccontextmanager
async def hosting(
    config: Engine,
    model: ModelFiles,
    listener: socket.socket,
    *,
    key: str,
    scratch: Path,
    log: Path,
    seed: int = 0,
    env: dict[str, str] | None = None,
    leads: bool = True,
) -> AsyncIterator[None]:
    """Starts the engine and serves weight updates on `listener`. `/status` says when the engine is ready."""
    address = listener.getsockname()[0]
    with listen(address, config.port) as probe:
        port, url = probe.getsockname()[1], url_of(probe)
    await asyncio.to_thread(remove, scratch)  # An engine that is started again has a host that holds nothing.
    model.copy_without_weights(scratch)
    command, needed = config.with_key(address, key, scratch).launch(model.folder, address, port, key, seed)
    async with engine_session() as session:
        engine = CLIENTS[config.api](session, url, key)
        host = EngineSidecar(engine, port, model, scratch, leads=leads, spans_nodes=config.shape[0] > 1)
        async with (
            serving(_create_app(host, key), listener),
            # Inside the server, which ends only once its requests have. One may be waiting for a frozen engine.
            child_process("engine", command, log, {**(env or {}), **config.env, **needed}),
            background_task(_await_engine(engine, host.status, config.start_timeout, log)),
            background_task(
                _watch_engine(session, url, host.status, config.silence_timeout) if leads else asyncio.sleep(0)
            ),
            background_task(host.retire_adapters()),
        ):
            yield


async def _await_engine(engine: EngineClient, status: HostStatus, seconds: float, log: Path) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not status.ready:
                try:
                    await engine.call("GET", "/health")
                    status.ready = True
                except Fault:
                    await asyncio.sleep(0.3)
    except TimeoutError:
        raise LongreinError(
            f"The engine was not ready after {seconds} s. See {log}, or raise engine.start_timeout."
        ) from None


async def _watch_engine(session: aiohttp.ClientSession, url: str, status: HostStatus, seconds: float) -> None:
    """Any answer will do, a refusal too. Not `/health`, for which SGLang generates and so needs its GPUs."""
    silent = 0  # Counted in tries, as a single one would also run out if it were this process that stood still.
    while silent < _PROBES:
        silent, next_try = silent + status.ready, time.monotonic() + seconds / _PROBES
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(seconds / _PROBES), session.get(f"{url}/v1/models"):
                silent = 0
        await asyncio.sleep(next_try - time.monotonic())
    raise ProcessLost(f"The engine at {url} has not answered for engine.silence_timeout, {seconds:g} s.")
