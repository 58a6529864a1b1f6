"""`longrein serve` and `longrein engine`: a gateway, or an inference host, until it is stopped."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from longrein.config.base import TemplateArguments
from longrein.engines.clients.base import engine_session
from longrein.engines.config import KEY_VARIABLE, BuiltinEngine, Engine
from longrein.engines.router import Router
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.orchestrator.manifest import claim
from longrein.orchestrator.monitoring.monitor import sending
from longrein.orchestrator.monitoring.traces import Tracer
from longrein.orchestrator.partial_configs import telemetry_of
from longrein.orchestrator.parts import local_launches, one_policy, router_of, start_fleet, start_gateway
from longrein.orchestrator.retention import retain
from longrein.redaction.key_patterns import KeyContext
from longrein.redaction.masking import hide, secrets_in
from longrein.runtime.http import is_loopback, listen, url_of
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.types.errors import LongreinError
from longrein.weights.dequantize import dequantized


@dataclass(frozen=True)
class ServeOptions:
    model: str
    run_dir: Path
    host: str
    port: int
    sglang: Sequence[str] = ()
    vllm: Sequence[str] = ()
    chat_template: Path | None = None
    history: HistoryMode = "sent"
    keep_gb: float | None = None
    expire_after: float | None = None
    otlp: str | None = None
    chat_template_kwargs: TemplateArguments | None = None


def read_template_arguments(text: str) -> TemplateArguments:
    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError as error:
        example = """'{"enable_thinking": false}'"""
        raise LongreinError(f"--chat-template-kwargs takes a JSON object, such as {example}. {error}") from error


async def serve(options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    run = RunFolder(options.run_dir.expanduser().resolve())
    telemetry_of(options.otlp).check()
    for url in (*options.sglang, *options.vllm):
        hide(secrets_in(url, KeyContext.PLAIN, "", "an engine's URL"))
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(options.host, options.port))
        session = await stack.enter_async_context(engine_session())
        engines = await Router.attach(
            session, os.environ.get(KEY_VARIABLE, ""), sglang=options.sglang, vllm=options.vllm
        )
        if not engines.states:
            BuiltinEngine().check()
        files = ModelFiles.find(options.model, weights=not engines.states)
        model = ChatModel.load(files, options.chat_template, options.chat_template_kwargs).require_readable_replies()
        stack.enter_context(run.locked())
        name = str(files.folder) if Path(options.model).expanduser().is_dir() else options.model
        claim(run, "serve", name, files, model, options.history)
        if not engines.states:
            seed = int.from_bytes(os.urandom(4))
            launches = partial(local_launches, stack, BuiltinEngine(), files, run, seed=seed, env={})
            engines = await router_of(stack, await start_fleet(stack, BuiltinEngine(), launches, None))
        gateway = await start_gateway(
            stack, run, one_policy(run, model, engines), listener, any_key=is_loopback(listener)
        )
        if options.otlp:
            gateway.episodes.add_end_listener(
                sending(stack, "The trace collector", Tracer(options.otlp, run, run.name).send)
            )
        await stack.enter_async_context(background_task(retain(gateway.episodes, run.logs, options.keep_gb)))
        await stack.enter_async_context(background_task(gateway.episodes.expire(options.expire_after)))
        on_ready(gateway.url)
        await asyncio.Future()


async def host_engine(
    config: Engine, model: str, host: str, port: int, log: Path, on_ready: Callable[[str, str], None]
) -> None:
    """`on_ready` gets the URL for `engine.url`, and the engine's own."""
    key = os.environ.get(KEY_VARIABLE, "")
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        if not key and not is_loopback(listener):
            raise LongreinError(f"Other machines can reach {host}. Set {KEY_VARIABLE} here and on the trainer.")
        for name in {"replicas", "nodes", "kv", "colocate", "weights_url"} & config.model_fields_set:
            raise LongreinError(
                f"{name} belongs in a run's config. `longrein engine` runs one engine, on this machine."
            )
        config.check()
        files = await asyncio.to_thread(dequantized, ModelFiles.find(model, weights=True))
        scratch = stack.enter_context(temporary_folder()) / "engine"  # The host makes it anew, which would lose a lock.
        await stack.enter_async_context(hosting(config, files, listener, key=key, scratch=scratch, log=log))
        session = await stack.enter_async_context(engine_session())
        engine = await SidecarClient(session, url_of(listener), key).engine()
        on_ready(url_of(listener), engine.url)
        await asyncio.Future()
