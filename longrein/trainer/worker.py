"""What one rank of the trainer holds, and how it answers each request."""

import math
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from longrein.models.files import ModelFiles
from longrein.runtime.files import write_record
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.trainer.backends.base import Head, TrainBackend
from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.fsdp import FsdpBackend
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.config import BackendConfig, TrainerConfig
from longrein.trainer.objectives import supervised
from longrein.trainer.objectives.experience import experience_of, groups_with, read_played
from longrein.trainer.objectives.rl import RLObjective, update
from longrein.trainer.profiles import profiled
from longrein.trainer.protocol import Evaluate, Step, TrainJob
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.publisher import Publisher
from longrein.weights.store import WeightStore

_MUCH_RECOMPUTED = 3


class _Saved(msgspec.Struct):
    """`learner.json` in a checkpoint."""

    kl_growth: float = 1.0
    """The adaptive coefficient over the configured one, which a resume may change."""
    backend: str = "fsdp"


def policy_of(
    model: Path, config: BackendConfig, world: ParallelDims, head: Head = "tokens", *, frozen: bool = False
) -> TrainBackend:
    if config.backend == "fsdp":
        return FsdpBackend(model, config, world, head, frozen=frozen)
    from longrein.trainer.backends.megatron.backend import MegatronBackend

    return MegatronBackend(model, config, world, head, frozen=frozen)


def learner_of(
    model: Path, teacher: Path | None, config: TrainerConfig, world: ParallelDims, policy: TrainBackend
) -> RLObjective:
    learner = RLObjective(config, policy)
    if config.has_critic:
        learner.critic = policy_of(model, config, world, "scalar")
    if config.penalised:
        learner.kl_coefficient = config.penalised.coefficient
        frozen = None if config.lora else policy_of(model, config, world, frozen=True)
        learner.reference = frozen.forward if frozen else policy.forward_base
    if teacher is not None:
        learner.teacher = policy_of(teacher, config, world, frozen=True).forward
    return learner


class TrainWorker:
    def __init__(self, job: TrainJob, config: TrainerConfig, world: ParallelDims) -> None:
        self._job, self._config, self._world = job, config, world
        self._run = job.run
        self._store = WeightStore.of(self._run)
        self.warnings: list[str] = []
        """For the controller to show."""
        if (late := max(config.profile_steps, default=0)) > job.steps:
            self.warnings.append(f"trainer.profile_steps has step {late}, and the run ends at step {job.steps}.")
        self._seed(0)
        policy = policy_of(Path(job.model), config, world, "scalar" if job.objective == "pairs" else "tokens")
        if policy.obstacle is not None:
            self.warnings.append(f"{policy.obstacle}, so it trains one sequence at a time and shares no prefix.")
        self._learner = learner_of(Path(job.model), Path(job.teacher) if job.teacher else None, config, world, policy)
        if job.checkpoint is not None:
            self._load(Path(job.checkpoint))
        self._publisher = Publisher(
            self._store, self._run.scratch, config.snapshot_every, policy.export_weights, TorchCollectives()
        )
        adapter = None
        if policy.adapter is not None and dist.get_rank() == 0:
            adapter = LoRAMetadata(policy.adapter, ModelFiles(Path(job.model)).fingerprint())
        self._publisher.start(job.version, adapter)
        self._make_room()

    @property
    def version(self) -> Version:
        return self._publisher.version

    def step(self, request: Step) -> Metrics:
        if request.step not in self._config.profile_steps:
            return self._step(request)
        with profiled(self._run.profiles, request.step):
            return self._step(request)

    def _step(self, request: Step) -> Metrics:
        started, share = time.monotonic(), self._config.rate_share(request.step, self._job.steps)
        self._seed(request.step)
        if self._job.objective == "episodes":
            metrics = self._reinforce(request, share)
        else:
            metrics = self._supervise(request, train=True)
            metrics |= update(self._learner.policy, self._config.learning_rate * share)
        if tree := metrics.get("train/tree_tokens"):
            metrics["train/computed_ratio"] = metrics["train/computed_tokens"] / tree
        if metrics.get("train/computed_ratio", 1) > _MUCH_RECOMPUTED:
            self.warnings.append(
                f"The trainer computes over {_MUCH_RECOMPUTED} times the tokens that the step's tree has "
                '(train/computed_ratio). If the episodes branch, history = "sampled" keeps each in one sequence. '
                "Where the model can train on trees, raise trainer.micro_batch_tokens to hold a whole group."
            )
        self._make_room()
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        return finite | {"time/train": time.monotonic() - started}

    def evaluate(self, request: Evaluate) -> Metrics:
        return self._supervise(request, train=False)

    def publish(self, step: int) -> None:
        self._publisher.publish(step)
        self._make_room()

    def snapshot(self) -> None:
        self._publisher.snapshot()

    def save(self, folder: Path) -> Future[Any]:
        folder.mkdir(exist_ok=True)
        if dist.get_rank() == 0:
            kl = self._config.penalised
            saved = _Saved(self._learner.kl_coefficient / kl.coefficient if kl else 1, self._config.backend)
            write_record(folder / "learner.json", saved)
        parts = [policy.save(folder / name) for name, policy in self._trained().items()]
        return self._world.writing.submit(lambda: [part.result() for part in parts])

    def _load(self, folder: Path) -> None:
        try:
            saved = msgspec.json.decode((folder / "learner.json").read_bytes(), type=_Saved)
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(
                f"Cannot read the checkpoint {folder}: {error}. Move it away to resume from the one before."
            ) from error
        if saved.backend != self._config.backend:
            raise LongreinError(
                f'This run\'s checkpoint needs trainer.backend = "{saved.backend}". To change the backend, start a new '
                "run from the model that `longrein export` gives."
            )
        if (kl := self._config.penalised) and kl.target:
            self._learner.kl_coefficient *= saved.kl_growth
        for name, policy in self._trained().items():
            if name == "critic" and not (folder / name).exists():
                self.warnings.append("The checkpoint has no critic, so one starts from the model.")
            else:
                policy.load(folder / name)

    def _trained(self) -> dict[str, TrainBackend]:
        return {"policy": self._learner.policy} | ({"critic": self._learner.critic} if self._learner.critic else {})

    def _reinforce(self, request: Step, rate_share: float) -> Metrics:
        source = RunFolder(Path(self._job.replayed)) if self._job.replayed else self._run
        with Trajectories.in_folder(source.trajectories) as stored:
            played = read_played(stored, request.groups, policy := self._job.policy)
        if not (groups := groups_with(policy, played, request.groups) if policy else request.groups):
            return {"train/episodes": 0}
        experience = experience_of(played, groups, policy=policy, routed=self._config.experts.replay)
        turns = (turn for tree, _ in played.values() for turn in tree.turns_of(policy) if turn.trainable)
        if self._config.experts.replay and not all(len(turn.routes) for turn in turns):
            self.warnings.append(
                "Some turns have no record of their experts, so the trainer chooses those. Does every engine have "
                "--enable-return-routed-experts?"
            )
        metrics = self._learner.step(experience, rate_share)
        if policy:  # Only its trainer knows in which episodes it had a part.
            totals = experience.rewards.totals
            metrics |= {"train/episodes": len(totals), "train/reward": float(totals.mean())}
        if metrics.get("train/updates"):
            self._learner.adapt(metrics, len(experience.rewards.totals))
        if source is not self._run or dist.get_rank():  # Only the first rank has the store.
            return metrics
        versions, counts = experience.versions.unique(return_counts=True)
        staleness = torch.tensor([self.version.step - self._store.version(each).step for each in versions.tolist()])
        mean = float((staleness * counts).sum() / counts.sum())
        return metrics | {"train/staleness_max": int(staleness.max()), "train/staleness_mean": mean}

    def _supervise(self, request: Step | Evaluate, *, train: bool) -> Metrics:
        loop = supervised.rank if self._job.objective == "pairs" else supervised.imitate
        return loop(self._learner.policy, request.examples, train=train)

    def _seed(self, step: int) -> None:
        """The random state follows from the step alone, so it is the same on each rank, in any layout and resume."""
        torch.manual_seed((self._job.seed * 1_000_003 + step) % 2**32)

    def _make_room(self) -> None:
        if self._job.colocated:
            torch.cuda.empty_cache()
