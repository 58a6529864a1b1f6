"""`longrein tinker`: one base model on the trainer and the engines, behind Tinker's API and the gateway."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator
from starlette.routing import Mount

from longrein.config.base import Config, ConfigPath, ModelName, TemplateArguments, optional_table
from longrein.engines.config import Engine
from longrein.gateway.token_policy import TokenPolicy
from longrein.orchestrator.engines import engine_pool, local_engines, note_engines, pool_router
from longrein.orchestrator.gateway_server import running_gateway
from longrein.orchestrator.manifest import RunManifest
from longrein.orchestrator.run import Run
from longrein.orchestrator.trainable import fetch_trainable
from longrein.runtime.files import remove_drafts
from longrein.runtime.http import listen
from longrein.runtime.processes import background_task, torch_environment
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.stopping import finish_saves
from longrein.tinker.checkpoints import Checkpoints
from longrein.tinker.protocol import TINKER_WORKER_MODULE
from longrein.tinker.routes import create_app
from longrein.tinker.samplers import BASE, Samplers
from longrein.tinker.service import Base, Service
from longrein.tinker.wire import Limits
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.trainer.config import BackendConfig
from longrein.trainer.worker_group import local_workers

_LAYOUT = (
    "ranks",
    "context_parallel",
    "env",
    "precision",
    "activation_checkpointing",
    "cpu_offload",
    "micro_batch_tokens",
)


class TinkerConfig(Config):
    model: ModelName
    run_dir: ConfigPath
    max_rank: PositiveInt = 64
    expire_after: PositiveFloat = 3600
    """Seconds of silence after which a session, or an episode with no reward, ends."""
    chat_template: ConfigPath | None = None
    chat_template_kwargs: TemplateArguments = {}
    history: HistoryMode = "sent"
    trainer: BackendConfig = optional_table()
    engine: Engine = optional_table()

    @model_validator(mode="after")
    def _all_take_effect(self) -> Self:
        for key in self.trainer.model_fields_set - set(_LAYOUT):
            raise ValueError(f"trainer.{key} has no effect here. The server takes: {', '.join(_LAYOUT)}")
        if self.engine.colocate or self.engine.kv == "keep" or getattr(self.engine, "data_parallel", 1) > 1:
            raise ValueError("clients sample their adapters at any time, so no engine.colocate, kv or data_parallel")
        return self


async def serve(
    config: TinkerConfig, host: str, port: int, on_ready: Callable[[str], None], stop_at_once: asyncio.Event
) -> None:
    """Serve until cancelled. The saves that clients have asked for are then finished, unless `stop_at_once` is set."""
    run, engine = RunFolder(config.run_dir), config.engine.for_adapters(config.max_rank, None)
    env = torch_environment(config.trainer.ranks + (0 if engine.url else engine.replicas))
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        engine.check()
        files = fetch_trainable(config.model, config.trainer)
        model = ChatModel.load(files, config.chat_template, config.chat_template_kwargs)
        manifest = RunManifest.for_server("tinker", config.model, files, model, config.history)
        await stack.enter_async_context(Run.open(run, manifest))
        place_engines = partial(local_engines, engine, files, run.policy(), seed=secrets.randbits(32), env=env)
        fleet = await stack.enter_async_context(engine_pool(engine, place_engines, None))
        workers = await stack.enter_async_context(
            local_workers(TINKER_WORKER_MODULE, config.trainer, files.folder, run.policy(), env)
        )
        fingerprint = await asyncio.to_thread(files.fingerprint)
        router = await stack.enter_async_context(pool_router(fleet))
        note_engines(run.policy(), router.states, keeps_kv=False)

        name = Path(config.model).name if Path(config.model).is_absolute() else config.model
        remove_drafts(run.weights)
        saved, policy = (
            Checkpoints(run.weights),
            TokenPolicy(id=BASE, name=name, model=model, context_length=router.context_length, engines=router),
        )
        samplers = await stack.enter_async_context(aclosing(Samplers(policy, fleet, saved)))
        limits = Limits(files.text_config["vocab_size"], router.context_length)
        base = Base(config.model, frozenset({name, config.model}), fingerprint, limits, config.max_rank)
        service = Service(base, workers, samplers, saved, run.scratch / "samplers")
        api = Mount("/api/v1", create_app(service, run.admin_key()))
        gateway = await stack.enter_async_context(running_gateway(run, samplers, listener, routes=[api]))
        stack.callback(service.stop)
        await stack.enter_async_context(background_task(gateway.episodes.expire(config.expire_after)))
        on_ready(gateway.url)
        try:
            await service.sweep(config.expire_after)
        finally:
            if saves := service.saves_under_way():
                await finish_saves(saves, unless=[stop_at_once.wait(), *workers.ranks_lost()])
                await asyncio.sleep(0.2)  # For the clients that wait to get their paths.
