"""`longrein replay`: training on a stored run's episodes, with no engine or sandbox."""

import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace
from pydantic import Field, PositiveInt

from longrein.config.base import ConfigPath, ModelName, RunIdentity, optional_table
from longrein.models.files import ModelFiles
from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.loop import Schedule, Trained, TrainLoop, write_result
from longrein.orchestrator.manifest import Claim
from longrein.orchestrator.monitoring.monitor import monitored
from longrein.orchestrator.parts import check_vocabulary, teacher_of, trainable
from longrein.orchestrator.resume import resume_point
from longrein.orchestrator.state import Progress
from longrein.rollout.groups import ScoredSample, rewards_differ
from longrein.rollout.replay import stored_groups
from longrein.rollout.task_order import SamplerState
from longrein.runtime.extras import require_torch
from longrein.runtime.processes import torch_environment
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trainer.client import Trainer, start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import LongreinError


class ReplayConfig(LoopConfig):
    source: RunIdentity[ConfigPath]
    """The folder of a train or a serve."""
    policy: RunIdentity[str | None] = None
    """Whose turns to train on, if the source has `[policies]`."""
    model: ModelName | None = None  # type: ignore[assignment]
    """By default the one that the source started from."""
    steps: PositiveInt | None = None
    """By default, as many as take one pass over the episodes."""
    groups_per_step: PositiveInt = 8
    group_size: int = Field(8, ge=2)
    """For episodes that were opened with no group. They are grouped by task if they have one."""
    trainer: TrainerConfig = optional_table()

    def source_folder(self) -> RunFolder:
        return RunFolder.existing(self.source).choose(self.policy, "the key `policy`")


@dataclass
class _Stored:
    groups: list[list[ScoredSample]]
    per_step: int
    trainer: Trainer
    taken: int

    @property
    def position(self) -> SamplerState:
        return SamplerState({"taken": self.taken})

    async def learn(self, step: int) -> Metrics:
        batch = [self.groups[(self.taken + offset) % len(self.groups)] for offset in range(self.per_step)]
        self.taken += self.per_step
        metrics = (await self.trainer.step(step, [tuple(sample.ref for sample in group) for group in batch])).metrics
        return metrics | {"train/reward": fmean(sample.reward for group in batch for sample in group)}

    async def evaluate(self) -> Metrics:
        return {}


async def replay(config: ReplayConfig, progress: Progress) -> Trained:
    require_torch("Training")
    source, run = config.source_folder(), RunFolder(config.run_dir)
    name, groups = config.model or source.record().model, _groups(source, config)
    per_step = min(config.groups_per_step, len(groups))
    steps = config.steps or math.ceil(len(groups) / per_step)
    files = await asyncio.to_thread(trainable, name, config.trainer)
    check_vocabulary(files, ModelFiles(source.tokenizer), f"the model of {source.path}")
    teacher = await asyncio.to_thread(teacher_of, config.trainer, files)
    async with AsyncExitStack() as stack:
        stack.enter_context(run.locked())
        model = ChatModel.load(files, source.tokenizer / "chat_template.jinja")
        claim = Claim(run)
        claim.take_model("replay", name, files, model, source.record().history)
        claim.take_config(config.model_copy(update={"steps": steps}))
        start = await resume_point(run, steps, progress)
        await stack.enter_async_context(monitored(run, config, progress))
        if start.has_work:
            state, saved = start.state, start.saved
            job = TrainJob(
                run_dir=str(run.path), model=str(files.folder), steps=steps, seed=config.seed, teacher=teacher
            )
            job = replace(job, checkpoint=saved, version=state.version, replayed=str(source.path), policy=source.policy)
            progress.activity = "loading the model"
            async with start_trainer(config.trainer, job, torch_environment(config.trainer.ranks)) as trainer:
                await start.commit(claim)
                course = _Stored(groups, per_step, trainer, state.position.sampler.get("taken", 0))
                schedule = Schedule(steps, config.trainer, config.callbacks, False, None)
                await TrainLoop(schedule, run, course, {None: trainer}, progress).run_from(state)
        else:
            await start.commit(claim)
        return await write_result(run, progress)


def _groups(source: RunFolder, config: ReplayConfig) -> list[list[ScoredSample]]:
    """Oldest first. Where agents ran elsewhere, a turn's reward stands alone, as it does in online training."""
    online = not source.config.exists() or "online" in source.settings()
    with Trajectories.in_folder(source.trajectories) as stored:
        groups = stored_groups(stored, group_size=config.group_size, policy=source.policy, per_turn=online)
    if config.trainer.dynamic_sampling:
        groups = [group for group in groups if rewards_differ(group)]
    if not groups:
        unequal = " whose rewards differ, as trainer.dynamic_sampling asks" if config.trainer.dynamic_sampling else ""
        raise LongreinError(f"{source.path} has no group of two scored training episodes{unequal}.")
    return groups
