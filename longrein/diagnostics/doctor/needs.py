"""Whether what a config names is there. These are a run's own checks, short of the large downloads."""

import os
import time

from longrein.diagnostics.doctor.machine import check_engine_program
from longrein.diagnostics.doctor.results import CheckResults
from longrein.engines.clients.base import engine_session
from longrein.engines.clients.hosted import require_litellm
from longrein.engines.config import KEY_VARIABLE, HostedEngine, SGLangEngine, VllmEngine
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.orchestrator.commands.replay import ReplayConfig
from longrein.orchestrator.commands.supervised import SupervisedConfig
from longrein.orchestrator.commands.train import tasks_to_train
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.preparation import harness_for, prepare_harness, private_files
from longrein.orchestrator.sources.examples import Reader, RowFormat
from longrein.orchestrator.task_sets import for_evaluation, held_out_sets, tasks_in
from longrein.orchestrator.trainable import check_trainable, check_vocabulary
from longrein.runtime.extras import require, require_torch
from longrein.runtime.http import listen
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.errors import LongreinError

AnyConfig = RunConfig | SupervisedConfig | ReplayConfig
_OBJECTIVES: dict[str, RowFormat] = {"sft": "chats", "reward": "pairs"}


def trains(config: AnyConfig) -> bool:
    """Otherwise it is only for `longrein eval`."""
    if not isinstance(config, RunConfig):
        return True
    trainable = any(
        not (each.frozen or isinstance(each.engine, HostedEngine)) for each in config.policies_by_id.values()
    )
    return trainable and bool(config.tasks or config.online or not config.eval)


def check_model(found: CheckResults, config: AnyConfig, *, here: bool) -> list[ModelFiles]:
    """Gives the model and any teacher, if they are there."""
    models: list[ModelFiles] = []
    with found.trying("model"):
        source = config.source_folder().record().model if isinstance(config, ReplayConfig) else ""
        name = config.model or source
        if isinstance(config, RunConfig) and isinstance(config.engine, HostedEngine):
            require_litellm(name)
            found.add("model", f"{name}, through litellm. It was not called.")
            return []
        models.append(files := ModelFiles.find(name, weights=False))
        template, arguments = getattr(config, "chat_template", None), getattr(config, "chat_template_kwargs", None)
        model = ChatModel.load(files, template, arguments)
        if isinstance(config, RunConfig):
            model.require_readable_replies()
        elsewhere = isinstance(config, RunConfig) and config.engine.urls and not trains(config)
        if here and name == str(files.folder) and not elsewhere:
            ModelFiles.find(name, weights=True)
        found.add("model", f"{name}, with its tokenizer and chat template")
    if here and trains(config):
        with found.trying("trainer"):
            require_torch("Training")
            config.trainer.backend.check_installed()
            if getattr(config, "cluster", None):
                require("ray", "ray", "A [cluster]")
    if models and trains(config):
        with found.trying("trainer"):
            check_trainable(name, config.trainer)
            if teacher := getattr(config.trainer, "teacher", None):
                models.append(ModelFiles.find(teacher.model, weights=False))
                check_vocabulary(models[1], files, "the student")
                check_trainable(teacher.model, config.trainer, teaches=True)
    return models


async def check_parts(found: CheckResults, config: AnyConfig, models: list[ModelFiles], *, here: bool) -> None:
    """`here` says whether they are to run on this machine."""
    if here:
        with found.trying("telemetry"):
            config.telemetry.check()
            listen(config.telemetry.host, config.telemetry.port).close()
    if isinstance(config, SupervisedConfig) and models:
        _check_data(found, config, models[0])
    if isinstance(config, RunConfig):
        await _check_tasks(found, config, here=here)
        if here:
            with found.trying("gateway"):
                listen(config.gateway.host, config.gateway.port).close()
        if here and not config.policies:
            await check_engine(found, config)


async def _check_tasks(found: CheckResults, config: RunConfig, *, here: bool) -> None:
    tasks = []
    with found.trying("tasks"):
        training, sets = tasks_to_train(config) if trains(config) else ([], held_out_sets(for_evaluation(config)))
        held_out = tasks_in(sets)
        if not (tasks := training + held_out) and not config.online:
            raise LongreinError('There are none. Add an [eval.tasks] table, with source = "your-tasks.jsonl".')
        found.add("tasks", f"{len(training):,} to train on and {len(held_out):,} to evaluate")
    with found.trying("harness"):
        if not tasks or (harness := harness_for(config, tasks)) is None:
            return
        # A suite's images can take hundreds of GB, so only the first is fetched.
        sample = [task for task in tasks if task.sandbox.image in (None, tasks[0].sandbox.image)]
        with found.trying("sandbox"):
            private = private_files(config, tasks)
            if here and (sandboxes := await prepare_harness(harness, config.sandbox, sample, private)):
                backend = sandboxes.config.kind
                found.add("sandbox", f"That of {tasks[0].id!r} starts on {backend}, and the harness is installed.")
            found.add("harness", harness.kind)


async def check_engine(found: CheckResults, config: RunConfig) -> None:
    engine = config.engine
    for url in engine.urls:
        with found.trying("engine"):
            async with engine_session() as session:
                status = await SidecarClient(session, url, os.environ.get(KEY_VARIABLE, "")).status()
            found.add("engine", f"{url} answers, and {'is ready' if status.ready else 'is still loading'}.")
    if engine.urls or isinstance(engine, HostedEngine):
        return
    with found.trying("engine"):
        if config.trainer.experts.replay:
            engine.for_replay()
        if isinstance(engine, SGLangEngine | VllmEngine):
            await check_engine_program(found, "engine", engine)
        else:
            engine.check()
            found.add("engine", engine.kind)


def _check_data(found: CheckResults, config: SupervisedConfig, files: ModelFiles) -> None:
    """Its rows must be chats or pairs. The config does not say which."""
    with found.trying("data"):
        sources = config.data + (config.eval.data if config.eval else [])
        model = ChatModel.load(files, config.chat_template, config.chat_template_kwargs)
        refusals = []
        for command, objective in _OBJECTIVES.items():
            try:
                rows = sum(len(Reader(model, files, objective, time.time()).read(source)) for source in sources)
            except LongreinError as error:
                refusals.append(f"For {command}: {error}")
            else:
                return found.add("data", f"{rows:,} rows for `longrein {command}`")
        raise LongreinError("\n".join(refusals))
