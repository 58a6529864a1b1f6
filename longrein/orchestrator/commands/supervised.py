"""`longrein sft` and `longrein reward`: training on examples from files."""

import asyncio
import copy
import json
import math
import operator
import time
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import Field, PositiveFloat, PositiveInt

from longrein.config.base import Config, ConfigPath, TemplateArguments, optional_table
from longrein.models.files import ModelFiles
from longrein.orchestrator.checkpoints import Checkpoints
from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.inputs.record import inputs_of_rows, keep_inputs, warn_of_changes
from longrein.orchestrator.loop import Schedule, Trained, TrainLoop, write_result
from longrein.orchestrator.manifest import Claim
from longrein.orchestrator.monitoring.monitor import monitored
from longrein.orchestrator.parts import trainable
from longrein.orchestrator.resume import resume_point
from longrein.orchestrator.sources.examples import Data, DataSource, Reader
from longrein.orchestrator.state import Progress
from longrein.rollout.task_order import SamplerState
from longrein.runtime.extras import require_torch
from longrein.runtime.processes import torch_environment
from longrein.runtime.run_folder import RunFolder
from longrein.tasks.samplers import draw
from longrein.telemetry.metrics import Metrics
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trainer.client import Trainer, start_trainer
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import Example, TrainJob
from longrein.types.errors import LongreinError


class _HeldOut(Config):
    data: Data
    every: PositiveInt | None = None
    """Steps between evaluations. There is always one at step 0 and one at the end."""


class _Trainer(BackendConfig):
    learning_rate: PositiveFloat = 1e-5


class SupervisedConfig(LoopConfig):
    steps: PositiveInt | None = None
    """By default, as many as take one pass over the data."""
    batch_size: PositiveInt = 32
    """Rows in each step."""
    chat_template: ConfigPath | None = None
    chat_template_kwargs: TemplateArguments = {}
    data: Data = Field(min_length=1)
    eval: _HeldOut | None = None
    trainer: _Trainer = optional_table()


@dataclass(frozen=True)
class _Examples:
    config: SupervisedConfig
    sources: dict[str, tuple[list[Example], float]]
    """Each one's rows and weight, under a name that does not change when others come and go."""
    held_out: list[Example]
    fingerprint: int
    trainer: Trainer
    order: dict[str, Any]

    @property
    def position(self) -> SamplerState:
        return SamplerState(copy.deepcopy(self.order))

    async def learn(self, step: int) -> Metrics:
        sizes = {name: (len(rows), weight) for name, (rows, weight) in self.sources.items()}
        drawn = [draw(sizes, self.order) for _ in range(self.config.batch_size)]
        return (await self.trainer.step(step, [self.sources[name][0][row] for name, row in drawn])).metrics

    async def evaluate(self) -> Metrics:
        started = time.monotonic()
        metrics = await self.trainer.evaluate(self.held_out)
        return metrics | {"time/eval": time.monotonic() - started, "eval/fingerprint": self.fingerprint}


def _by_source(read: Iterable[tuple[DataSource, list[Example]]]) -> dict[str, list[Example]]:
    examples: dict[str, list[Example]] = {}
    for source, own_examples in read:
        examples.setdefault(source.source, []).extend(own_examples)
    return examples


def _after_a_move(order: dict[str, Any], names: Collection[str], run: RunFolder) -> dict[str, Any]:
    """Carry the place in each source over to its present name, which changes with its path if the project moves."""
    held, move = [table["source"] for table in run.settings().get("data", ())], run.move()
    old_names = {name: json.loads(name) for name in order.get("weights", ()) if name not in names}
    new_names = {}
    for name in (name for name in names if name not in order.get("weights", ())):
        table = json.loads(name)
        path = table["source"]
        # Of sources whose files have one name, it is the one whose folders have the same names too.
        likeness = {
            old: _shared_ending(old_table["source"], path)
            for old, old_table in old_names.items()
            if old_table | {"source": path} == table and old not in new_names
        }
        if any(likeness.values()) and any(move.is_same(source, path) for source in held):
            new_names[max(likeness, key=likeness.__getitem__)] = name
    return {
        key: {new_names.get(name, name): count for name, count in value.items()} if isinstance(value, dict) else value
        for key, value in order.items()
    }


def _shared_ending(one: str, other: str) -> int:
    """In how many names two paths agree, counted from their ends."""
    return sum(takewhile(bool, map(operator.eq, reversed(one.split("/")), reversed(other.split("/")))))


async def supervise(command: Literal["sft", "reward"], config: SupervisedConfig, progress: Progress) -> Trained:
    require_torch("Training")
    files, run = ModelFiles.find(config.model, weights=False), RunFolder(config.run_dir)
    model = ChatModel.load(files, config.chat_template, config.chat_template_kwargs)
    progress.activity = "reading the data"
    objective = "reward-model" if command == "reward" else "sft"
    # Some templates print the date, and a resume must see the same tokens.
    moment = Checkpoints(run.checkpoints).latest()[0].position.sampler.get("moment", time.time())
    reader = Reader(model, files, "pairs" if command == "reward" else "chats", moment)
    sources = {
        each.model_dump_json(exclude={"weight", "ignore"}): (reader.read(each), each.weight) for each in config.data
    }
    if len(sources) < len(config.data):
        raise LongreinError("[[data]] has the same source twice. List it once, with a weight.")
    held_out_sources = [(source, reader.read(source)) for source in (config.eval.data if config.eval else ())]
    held_out = [example for _, examples in held_out_sources for example in examples]
    training_sources = zip(config.data, (examples for examples, _ in sources.values()), strict=True)
    inputs = inputs_of_rows(_by_source(training_sources), _by_source(held_out_sources))
    if config.eval and any(source.weight != 1 for source in config.eval.data):
        raise LongreinError("eval.data takes no weight: each of its rows is scored once.")
    steps = config.steps or math.ceil(sum(len(rows) for rows, _ in sources.values()) / config.batch_size)
    files = await asyncio.to_thread(trainable, config.model, config.trainer)
    async with AsyncExitStack() as stack:
        stack.enter_context(run.locked())
        claim = Claim(run)
        claim.take_model(command, config.model, files, model, "sent")
        claim.take_config(config.model_copy(update={"steps": steps}))
        start = await resume_point(run, steps, progress)
        warn_of_changes(run, inputs)
        claim.when_confirmed(partial(keep_inputs, run, inputs))
        await stack.enter_async_context(monitored(run, config, progress))
        if start.has_work:
            state, saved = start.state, start.saved
            order = {"seed": config.seed, "moment": moment} | _after_a_move(state.position.sampler, sources, run)
            job = TrainJob(
                run_dir=str(run.path), model=str(files.folder), objective=objective, steps=steps, seed=config.seed
            )
            job = replace(job, checkpoint=saved, version=state.version)
            progress.activity = "loading the model"
            async with start_trainer(config.trainer, job, torch_environment(config.trainer.ranks)) as trainer:
                await start.commit(claim)
                course = _Examples(config, sources, held_out, inputs.fingerprint, trainer, order)
                every = config.eval.every if config.eval else None
                schedule = Schedule(steps, config.trainer, config.callbacks, bool(held_out), every)
                await TrainLoop(schedule, run, course, {None: trainer}, progress).run_from(state)
        else:
            await start.commit(claim)
        return await write_result(run, progress)
