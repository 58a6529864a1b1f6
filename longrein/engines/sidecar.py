"""What runs on an inference host: an engine, and beside it a sidecar with a copy of its weights that deltas patch."""

import asyncio
import functools
import secrets
import shutil
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import aiohttp
import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import EngineClient, engine_session
from longrein.engines.clients.patchers import PATCHERS
from longrein.engines.clients.sglang import BuiltinClient
from longrein.engines.config import BuiltinEngine, Engine
from longrein.engines.failed_proof import WrongWeights
from longrein.engines.proof import check_adapter, write_decoy
from longrein.engines.sidecar_client import CORRUPT_WEIGHTS_STATUS, WRONG_WEIGHTS_STATUS, SidecarStatus
from longrein.engines.sidecar_copy import SidecarCopy
from longrein.engines.updater import EngineUpdater
from longrein.engines.weight_sync.parts import (
    PART_GONE_STATUS,
    TRANSFER_FAILED_STATUS,
    PartGone,
    PullRequest,
    TransferFailed,
)
from longrein.engines.weight_sync.pull import pull_delta
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import format_of, format_of_tensors
from longrein.runtime import storage
from longrein.runtime.files import remove
from longrein.runtime.http import bearer, could_be_web_page, listen, same_key, serving, url_of
from longrein.runtime.interfaces import gloo_environment
from longrein.runtime.processes import background_task, child_process
from longrein.types.errors import Fault, LongreinError, ProcessLost
from longrein.types.versions import LoRAMetadata
from longrein.weights.codec import CorruptWeights
from longrein.weights.deltas import Delta
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint

_SILENT_PROBES = 5
"""How many probes in a row, spread over `engine.silence_timeout`, an engine may leave unanswered."""
_HEALTH_POLL_SECONDS = 0.3

# These become the names of folders.
SlotName = Annotated[str, Query(pattern=r"^[\w-]*$")]
"""The name of an adapter's slot, or "" for the slot of the engine's own weights."""
NonEmptyName = Annotated[str, Query(pattern=r"^[\w-]+$")]


@dataclass(kw_only=True)
class _WeightSlot:
    """One line of versions: the engine's own weights, or one of the adapters that it samples side by side."""

    copy: SidecarCopy
    adapters: list[Path] = field(default_factory=list)
    """The folders of the versions that the engine has loaded as adapters, oldest first."""


class EngineSidecar:
    """The HTTP routes through which a stock engine is given new weights.

    An update has two steps. `stage` changes a copy on the engine's own host while the engine serves. `load` or
    `load_adapter` then has the engine take that version through its own routes, and prove that it did. An engine on
    several nodes has a sidecar on each. Only the one that `leads` talks to the engine. The others keep its files.
    """

    def __init__(
        self, engine: EngineClient, port: int, model: ModelFiles, folder: Path, *, config: Engine, leads: bool
    ) -> None:
        self.status = SidecarStatus(api=engine.api, engine_port=port, boot=secrets.token_hex(4), ready=not leads)
        self._leads = leads
        self._base_fingerprint = functools.cache(model.fingerprint)
        self._engine = engine
        self._quantization = format_of(model)
        self._unpatchable_reason = None
        patcher = None
        if config.update == "patch":
            if config.patch_route is None:
                self._unpatchable_reason = "Only the built-in engine, SGLang, and vLLM on one node take patches."
            elif self._quantization is not None and config.patch_route != "builtin":
                self._unpatchable_reason = f"It repacks {self._quantization} weights for its kernels."
            else:
                patcher = PATCHERS[config.patch_route](engine, folder)
        copy = SidecarCopy(folder, for_patching=patcher is not None)
        self._updater = EngineUpdater(
            engine, copy, patcher, spans_nodes=config.shape.nodes > 1, has_draft=config.draft_tokens > 0
        )
        self._checked_adapters = set[frozenset[str]]()
        """The tensors' names of each kind of adapter that the engine has proved that it applies."""
        self._folder = folder
        self._slots = {"": _WeightSlot(copy=copy)}
        self._lock = asyncio.Lock()
        self._retired_adapters = asyncio.Queue[Path]()

    def create_app(self, key: str) -> FastAPI:
        """Build the app. Every route needs the key."""

        async def check_key(request: Request) -> None:
            if not same_key(bearer(request), key):
                raise HTTPException(401, "Wrong key.")
            if not key and could_be_web_page(request):
                raise HTTPException(403, "With no key, this host answers only programs that call it as localhost.")

        app = FastAPI(dependencies=[Depends(check_key)], openapi_url=None)
        app.add_exception_handler(LongreinError, _answer_with(409))
        app.add_exception_handler(OSError, _answer_with(507))
        app.add_exception_handler(CorruptWeights, _answer_with(CORRUPT_WEIGHTS_STATUS))
        app.add_exception_handler(WrongWeights, _answer_with(WRONG_WEIGHTS_STATUS))
        app.add_exception_handler(TransferFailed, _answer_with(TRANSFER_FAILED_STATUS))
        app.add_exception_handler(PartGone, _answer_with(PART_GONE_STATUS))
        app.post("/weights/pull")(self.pull)
        app.put("/weights/{kind}")(self.stage)
        app.post("/weights/load")(self.load)
        app.post("/weights/adapter")(self.load_adapter)
        app.delete("/weights")(self.drop)
        app.get("/status")(self.report)
        return app

    async def report(self, slot: SlotName = "") -> Any:
        """Answer with the `SidecarStatus`, as it is for one slot."""
        staged = self._slots[slot].copy.checksum if slot in self._slots else None
        return msgspec.structs.asdict(self.status) | {"staged": staged}

    async def stage(
        self,
        kind: Literal["snapshot", "delta"],
        checksum: str,
        request: Request,
        url: str | None = None,
        slot: SlotName = "",
    ) -> None:
        """Take a file, from the body or from `url`, into the copy, while the engine goes on serving."""
        incoming = self._folder / f"incoming-{secrets.token_hex(4)}"
        try:
            with incoming.open("wb") as file:
                async for block in request.stream():
                    file.write(block)
            if url is not None:
                try:
                    await asyncio.to_thread(storage.download, url, incoming)
                except LongreinError as error:
                    raise CorruptWeights(str(error)) from error
            if kind == "delta":
                await self.stage_delta(await asyncio.to_thread(_read_delta, incoming), checksum, slot)
            else:
                async with self._lock:
                    await asyncio.to_thread(self._copy_in(slot).take_snapshot, incoming, checksum)
        finally:
            remove(incoming)

    async def pull(self, request: Request, slot: SlotName = "") -> None:
        """Fetch a delta from the trainer's ranks into the copy. The body is a `PullRequest`."""
        pull = msgspec.json.decode(await request.body(), type=PullRequest)
        host, _ = request.scope["server"]
        await self.stage_delta(await pull_delta(pull, host), pull.checksum, slot)

    async def stage_delta(self, delta: Delta, checksum: str, slot: str = "") -> None:
        """Take a delta into the copy, however it came. It raises `CorruptWeights` unless it leads to `checksum`."""
        async with self._lock:
            await asyncio.to_thread(self._copy_in(slot).take_delta, delta, checksum)

    async def load(self, version: int, checksum: str, keep_kv: bool = False, slot: SlotName = "") -> dict[str, float]:
        """Have the engine pause and take the staged version in place of its weights."""
        async with self._lock:
            if slot:
                raise LongreinError("Only adapters can share an engine. Whole weights need one of their own.")
            self._check_format(self._staged_checkpoint(slot, version, checksum))
            if self._unpatchable_reason is not None:  # Only now, as it does not matter to a run with adapters.
                self._updater.stop_patching(self._unpatchable_reason)
                self._unpatchable_reason = None
            self.status.loaded = checksum  # Even if loading fails, as the engine may then hold a part of them.
            return {"pause_seconds": await self._updater.update(version, keep_kv=keep_kv)}

    async def load_adapter(
        self, version: int, checksum: str, name: NonEmptyName, keep: int, request: Request, slot: SlotName = ""
    ) -> None:
        """Load the staged copy as the newest of the slot's `keep` adapters, with no pause.

        The body is a `LoRAMetadata`.
        """
        async with self._lock:
            checkpoint = self._staged_checkpoint(slot, version, checksum)
            if self.status.loaded is not None:
                raise LongreinError("This engine holds another run's weights, and not its base model. Restart it.")
            adapter = msgspec.json.decode(await request.body(), type=LoRAMetadata)
            adapter.check_base(await asyncio.to_thread(self._base_fingerprint), "This engine's model")
            folder = await asyncio.to_thread(self._write_adapter, name, checkpoint, adapter.config)
            if self._leads:
                await self._engine.load_adapter(folder)
            await self._check_adapter(checkpoint, version, name, adapter.config)
            self._slots[slot].copy.for_patching = False
            loaded = self._slots[slot].adapters
            loaded.append(folder)
            while len(loaded) > keep:
                self._retired_adapters.put_nowait(loaded.pop(0))

    async def drop(self, slot: NonEmptyName) -> None:
        """Forget a slot. Replies that are under way still end on its adapters."""
        async with self._lock:
            dropped = self._slots.pop(slot, None)
            if dropped is None:
                return
            for folder in dropped.adapters:
                self._retired_adapters.put_nowait(folder)
            await asyncio.to_thread(remove, dropped.copy.folder)

    async def unload_retired_adapters(self) -> None:
        """Unload old adapters until this is cancelled. It is no part of a route, since each waits for its replies."""
        while True:
            folder = await self._retired_adapters.get()
            if self._leads:
                await self._engine.unload_adapter(folder.name)
            await asyncio.to_thread(remove, folder)

    def close(self) -> None:
        """Free the memory in which the copy of the weights lies."""
        self._slots[""].copy.close()

    def _copy_in(self, slot: str) -> SidecarCopy:
        if slot not in self._slots:
            self._slots[slot] = _WeightSlot(copy=SidecarCopy(self._folder / "slots" / slot, for_patching=False))
        return self._slots[slot].copy

    async def _check_adapter(
        self, checkpoint: LocalCheckpoint, version: int, name: str, config: dict[str, Any]
    ) -> None:
        """Check the first adapter of each kind. Later ones have names and folders of their own, so none is stale."""
        tensor_names = frozenset(tensor.name for tensor in checkpoint.digests())
        if tensor_names in self._checked_adapters:
            return
        unscaled = config | {"lora_alpha": config["r"]}
        decoy = await asyncio.to_thread(self._write_adapter, f"{name}-decoy", checkpoint, unscaled)
        await asyncio.to_thread(write_decoy, decoy / ADAPTER_FILE)
        if self._leads:  # The other nodes keep their copy, which the engine reads when this one tells it to.
            await check_adapter(self._engine, version, name, decoy)
            await asyncio.to_thread(remove, decoy)
        self._checked_adapters.add(tensor_names)

    def _write_adapter(self, name: str, checkpoint: LocalCheckpoint, config: dict[str, Any]) -> Path:
        folder = self._folder / "adapters" / name
        folder.mkdir(parents=True)
        (folder / ADAPTER_CONFIG).write_bytes(msgspec.json.encode(config))
        shutil.copyfile(checkpoint.path, folder / ADAPTER_FILE)
        return folder

    def _check_format(self, checkpoint: LocalCheckpoint) -> None:
        """Refuse weights in another format than the engine's, whose loader might skip their codes or their scales."""
        sent = format_of_tensors({tensor.name: tensor.dtype for tensor in checkpoint.digests()})
        if sent != self._quantization:
            flag = f"with --quantization {sent}" if sent else "without --quantization"
            raise LongreinError(
                f"This engine holds its model in {self._quantization or 'bf16'}, and the run's weights are in "
                f"{sent or 'bf16'}. Start `longrein engine` {flag}."
            )

    def _staged_checkpoint(self, slot: str, version: int, checksum: str) -> LocalCheckpoint:
        checkpoint = self._slots[slot].copy.checkpoint if slot in self._slots else None
        if checkpoint is None or checkpoint.checksum != checksum:
            raise CorruptWeights(f"Version {version} has not been staged on this host.")
        return checkpoint


def _read_delta(path: Path) -> Delta:
    try:
        return Delta.read(path)
    except CorruptWeights as error:
        raise CorruptWeights(f"The delta is damaged: {error}.") from error


def _answer_with(status: int) -> Callable[[Request, Exception], JSONResponse]:
    return lambda _, error: JSONResponse({"detail": str(error)}, status)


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
    """Run an engine's process, and its sidecar on `listener`, for the length of the block.

    The block is entered at once, and `/status` says when the engine is ready. It fails if the engine does.
    """
    address = listener.getsockname()[0]
    with listen(address, config.port) as reserved:
        port = reserved.getsockname()[1]
        url = url_of(reserved)
    await asyncio.to_thread(remove, scratch)  # An engine that is started again has a sidecar that holds nothing.
    model.copy_without_weights(scratch)
    command, launch_env = config.with_key(address, key, scratch).launch(model.folder, address, port, key, seed)
    process_env = {**gloo_environment(address), **(env or {}), **config.env, **launch_env}
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(engine_session())
        client = BuiltinClient if isinstance(config, BuiltinEngine) else CLIENTS[config.api]
        engine = client(session, url, key)
        sidecar = EngineSidecar(engine, port, model, scratch, config=config, leads=leads)
        stack.callback(sidecar.close)
        await stack.enter_async_context(serving(sidecar.create_app(key), listener))
        # The process is stopped before the server, which waits for its requests. One may wait for a frozen engine.
        await stack.enter_async_context(child_process("engine", command, log, process_env))
        await stack.enter_async_context(background_task(sidecar.unload_retired_adapters()))
        if leads:
            await stack.enter_async_context(background_task(_watch_engine(engine, session, sidecar, config, log)))
        yield


async def _watch_engine(
    engine: EngineClient, session: aiohttp.ClientSession, sidecar: EngineSidecar, config: Engine, log: Path
) -> None:
    """Mark the sidecar ready once the engine has loaded. Fail if it never does, or later falls silent."""
    try:
        async with asyncio.timeout(config.start_timeout):
            await _wait_until_healthy(engine)
    except TimeoutError:
        raise LongreinError(
            f"The engine was not ready after {config.start_timeout} s. See {log}, or raise engine.start_timeout."
        ) from None
    sidecar.status.ready = True
    await _wait_for_silence(session, engine.url, config.silence_timeout)
    raise ProcessLost(
        f"The engine at {engine.url} has not answered for engine.silence_timeout, {config.silence_timeout:g} s."
    )


async def _wait_until_healthy(engine: EngineClient) -> None:
    while True:
        try:
            await engine.call("GET", "/health")
            return
        except Fault:
            await asyncio.sleep(_HEALTH_POLL_SECONDS)


async def _wait_for_silence(session: aiohttp.ClientSession, url: str, seconds: float) -> None:
    """Return once the engine's server has answered nothing for so long.

    Any answer will do, a refusal too. The probe is not `/health`, for which SGLang generates and so needs its GPUs.
    Silence is counted in probes, because a single long one would also run out if it were this process that stood still.
    """
    interval = seconds / _SILENT_PROBES
    unanswered = 0
    while unanswered < _SILENT_PROBES:
        next_probe = time.monotonic() + interval
        try:
            async with asyncio.timeout(interval), session.get(f"{url}/v1/models"):
                unanswered = 0
        except (TimeoutError, aiohttp.ClientError):
            unanswered += 1
        await asyncio.sleep(next_probe - time.monotonic())
