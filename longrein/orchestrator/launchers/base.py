"""The interface between a run and the place where its processes live."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from longrein.engines.config import Engine
from longrein.engines.pool import EngineLaunch
from longrein.gateway.episodes import EpisodeRegistry
from longrein.orchestrator.policy_runtime import PolicyRuntimes
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.rollout.runner import EpisodeRunner
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob


@dataclass(frozen=True, kw_only=True)
class RolloutServices:
    """The running side of rollout, as the controller sees it."""

    episodes: EpisodeRegistry
    """The controller's store of episodes, which every gateway's end up in."""
    runner: EpisodeRunner | None
    """None for an online run with no harness, whose agents all run elsewhere."""


class Launcher(Protocol):
    """Starts a run's engines, trainers and rollout workers, on this machine or on a cluster.

    A launcher decides only where things run. Each method is a context manager that owns what it starts: leaving the
    block stops it, and the block fails if it dies for good. A run starts the engines once for each group of policies
    that share them, then a trainer for each policy that is trained, and then the rollout. After a trainer on a cluster
    is lost, the trainers and the rollout are started again, and the engines stay. Colocated engines have loaded, and
    are asleep, whenever a trainer starts.
    """

    def engines(
        self, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> AbstractAsyncContextManager[list[EngineLaunch]]:
        """Reserve a place for each replica of the engine, and yield the functions that start them there.

        `policy` is the first of those that share these engines. `engine` is its config, adapted to serve them all.
        """

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]:
        """Start the ranks that train `job.policy`, and yield once they have loaded the model."""

    def rollout(self, policies: PolicyRuntimes) -> AbstractAsyncContextManager[RolloutServices]:
        """Start the gateways in front of the policies' engines, and the workers that run episodes."""
