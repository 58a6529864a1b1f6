"""`longrein serve`: a gateway that records every call, until it is stopped."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longrein.config.base import TemplateArguments
from longrein.engines.clients.base import engine_session
from longrein.engines.config import KEY_VARIABLE, BuiltinEngine
from longrein.engines.router import Router
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import engine_pool, local_engines, pool_router
from longrein.orchestrator.gateway_server import one_policy, running_gateway
from longrein.orchestrator.manifest import RunManifest
from longrein.orchestrator.monitoring.monitor import export_queue
from longrein.orchestrator.monitoring.traces import TraceExporter
from longrein.orchestrator.partial_configs import telemetry_of
from longrein.orchestrator.retention import retain
from longrein.orchestrator.run import Run
from longrein.redaction.key_patterns import KeyContext
from longrein.redaction.masking import hide, secrets_in
from longrein.runtime.http import is_loopback, listen
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The flags of `longrein serve`."""

    model: str
    run_dir: Path
    host: str
    port: int
    sglang: Sequence[str] = ()
    vllm: Sequence[str] = ()
    chat_template: Path | None = None
    chat_template_kwargs: TemplateArguments | None = None
    history: HistoryMode = "sent"
    keep_gb: float | None = None
    expire_after: float | None = None
    otlp: str | None = None


def default_run_dir(model: str) -> Path:
    """Return the folder for a server whose user has named none."""
    return Path("runs", f"serve-{Path(model).resolve().name}")


async def serve(options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Serve until cancelled. `on_ready` gets the gateway's URL once the model answers."""
    folder = RunFolder(options.run_dir.expanduser().resolve())
    telemetry_of(options.otlp).check()
    for url in (*options.sglang, *options.vllm):
        hide(secrets_in(url, KeyContext.PLAIN, "", "an engine's URL"))
    starts_engine = not options.sglang and not options.vllm

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        listener = stack.enter_context(listen(options.host, options.port))
        if starts_engine:
            BuiltinEngine().check()
        else:
            key = os.environ.get(KEY_VARIABLE, "")
            router = await Router.attach(await enter(engine_session()), key, sglang=options.sglang, vllm=options.vllm)
        files = ModelFiles.find(options.model, weights=starts_engine)
        model = ChatModel.load(files, options.chat_template, options.chat_template_kwargs).require_readable_replies()
        model_name = str(files.folder) if Path(options.model).expanduser().is_dir() else options.model

        await enter(Run.open(folder, RunManifest.for_server("serve", model_name, files, model, options.history)))
        if starts_engine:
            router = await enter(_builtin_engine(files, folder))
        policies = one_policy(folder, model, router)
        gateway = await enter(running_gateway(folder, policies, listener, any_key=is_loopback(listener)))
        if options.otlp:
            traces = TraceExporter(options.otlp, folder, folder.name)
            gateway.episodes.add_end_listener(await enter(export_queue("The trace collector", traces.send)))
        await enter(background_task(retain(gateway.episodes, folder.logs, options.keep_gb)))
        await enter(background_task(gateway.episodes.expire(options.expire_after)))
        on_ready(gateway.url)
        await asyncio.Future()


@asynccontextmanager
async def _builtin_engine(files: ModelFiles, folder: RunFolder) -> AsyncIterator[Router]:
    config = BuiltinEngine()
    place_engines = partial(local_engines, config, files, folder.policy(), seed=secrets.randbits(32), env={})
    async with engine_pool(config, place_engines, None) as pool, pool_router(pool) as router:
        yield router
