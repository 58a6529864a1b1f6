"""Reinforcement learning on stored episodes. The mathematics of a step is in `policy_gradient.py`."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace
from typing_extensions import override

from longrein.runtime.run_folder import RunFolder
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.objectives.base import Objective, ObjectiveContext
from longrein.trainer.objectives.experience import experience_of, groups_with, load_episodes
from longrein.trainer.objectives.policy_gradient import PolicyGradient
from longrein.trainer.protocol import SkipReason, StepReport
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import Group


class RLObjective(Objective[list[Group]]):
    """A policy-gradient loss on groups of episodes, of which each rank reads its share from the trajectory store."""

    data_type = list[Group]

    def __init__(self, context: ObjectiveContext) -> None:
        job = context.job
        self._config = context.config
        self._warn = context.warn
        self._data_parallel = context.data_parallel
        self._policy_id = job.turn_filter
        self._trajectories = RunFolder(Path(job.replayed or job.run_dir)).trajectories
        teacher = Path(job.teacher) if job.teacher else None
        self._algorithm = PolicyGradient.load(context.config, context.load_model, Path(job.model), teacher)
        self.policy = self._algorithm.policy

    @override
    def step(self, data: list[Group], lr_scale: float) -> StepReport:
        """Read the episodes of the groups, and train on the turns that are this policy's."""
        ranks = self._data_parallel
        with Trajectories.in_folder(self._trajectories) as stored:
            episodes = load_episodes(stored, data, self._policy_id, ranks)
        groups = groups_with(self._policy_id, episodes, data, ranks)
        if not groups:
            return StepReport(updates=0, skip_reason=SkipReason.NO_GROUP, metrics={"train/episodes": 0})
        replay = self._config.experts.replay
        experience = experience_of(episodes, groups, policy=self._policy_id, routed=replay, ranks=ranks)
        if replay and experience.has_unrouted_turns:
            self._warn(
                "Some turns have no record of their experts, so the trainer chooses those. Does every engine have "
                "--enable-return-routed-experts?"
            )
        report = self._algorithm.step(experience, lr_scale)
        return replace(report, targets_by_version=experience.targets_by_version)

    @override
    def trained_models(self) -> dict[str, TrainModel]:
        """Return the policy and any critic."""
        models = {"policy": self.policy}
        if self._algorithm.critic is not None:
            models["critic"] = self._algorithm.critic
        return models

    @override
    def state(self) -> dict[str, float]:
        """Return how far an adaptive KL coefficient has moved."""
        kl = self._config.active_kl
        if kl is None:
            return {}
        # The ratio is kept and not the coefficient itself, because a resume may configure another.
        return {"kl_growth": self._algorithm.kl_coefficient / kl.coefficient}

    @override
    def restore(self, state: Mapping[str, float]) -> None:
        """Move an adaptive KL coefficient to where it was."""
        kl = self._config.active_kl
        if kl is not None and kl.target is not None:
            self._algorithm.kl_coefficient = kl.coefficient * state.get("kl_growth", 1.0)
