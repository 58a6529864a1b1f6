"""One rank of a training run: it holds the objective, and publishes, saves and restores what that trains."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, assert_never

import msgspec
import torch
from msgspec.structs import replace

from longrein.engines.weight_sync.base import SenderContext, WeightSender
from longrein.models.files import ModelFiles
from longrein.runtime.files import read_record, write_record
from longrein.telemetry.metrics import Metrics
from longrein.trainer import rpc
from longrein.trainer.backends.base import BackendRuntime, Head, RankContext, TrainModel
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.base import ObjectiveContext, find_objective
from longrein.trainer.profiles import profiled
from longrein.trainer.protocol import (
    EvaluateRequest,
    OffloadRequest,
    OnloadRequest,
    PublishRequest,
    SaveRequest,
    SenderAddressesRequest,
    SenderRequest,
    SharesRequest,
    SnapshotRequest,
    StepReport,
    StepRequest,
    TrainJob,
    TrainRequest,
    VersionRequest,
)
from longrein.trainer.rpc import StartRequest
from longrein.trainer.shares import StepShare
from longrein.types.errors import LongreinError, known_cause
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.background import BackgroundPublisher
from longrein.weights.deltas import Delta
from longrein.weights.export import EXPORT, ExportTransform
from longrein.weights.publisher import PublisherContext
from longrein.weights.quantized_export import QuantizedExport
from longrein.weights.store import WeightStore

_STATE_FILE = "learner.json"
"""In a checkpoint: the backend's name, and the objective's `state`."""
_MUCH_RECOMPUTED = 3
"""How many times its tree's tokens a step may compute before the user is warned."""


def start_train_worker(request: StartRequest[TrainJob]) -> "TrainWorker":
    """Join the other ranks, and load the job's models and checkpoint."""
    with _errors_name_the_policy(request.job):
        config = TrainerConfig.model_validate_json(request.config)
        context = RankContext(rank=request.rank, rendezvous=request.rendezvous, gpu=request.gpu, seed=request.job.seed)
        return TrainWorker(request.job, config, config.backend.build(config, context), request.rank)


class TrainWorker:
    """The `RankWorker` of a training run. It knows nothing of what its objective minimizes."""

    def __init__(self, job: TrainJob, config: TrainerConfig, backend: BackendRuntime, rank: int) -> None:
        self._job = job
        self._config = config
        self._backend = backend
        self._models: list[TrainModel] = []
        self._checkpoint_waiter = ThreadPoolExecutor(1)
        self._rank = rank
        self._store = WeightStore.of(job.folder)
        self.warnings = list(backend.warnings)

        last_profiled = max(config.profile_steps, default=0)
        if last_profiled > job.steps:
            self.warnings.append(
                f"trainer.profile_steps has step {last_profiled}, and the run ends at step {job.steps}."
            )

        self._seed(0)
        context = ObjectiveContext(
            job=job,
            config=config,
            load_model=self._load_model,
            warn=self.warnings.append,
            data_parallel=backend.data_parallel,
        )
        self._objective = find_objective(job.objective)(context)
        reason = self._objective.policy.tree_unsupported_reason
        if reason is not None:
            self.warnings.append(f"{reason}, so it trains one sequence at a time and shares no prefix.")
        if job.checkpoint is not None:
            self._restore(Path(job.checkpoint))
        self._sender = WeightSender()
        self._publisher = self._start_publisher()
        self._published_step = self._publisher.version.step
        """The step of the newest version, which may still be on its way into the store."""
        self._seconds_publishing = 0.0
        """How long the last request to publish held this rank."""

    def handle(self, request: TrainRequest) -> object:
        """Answer one request. Its class says what the result is."""
        with _errors_name_the_policy(self._job):
            match request:
                case StepRequest():
                    return self._step(request)
                case EvaluateRequest():
                    return self._objective.evaluate(self._decode(request.data))
                case VersionRequest():
                    return self._publisher.version
                case SharesRequest():
                    return self._backend.collectives.gather(StepShare.of(self._backend.data_parallel), StepShare)
                case SenderAddressesRequest():
                    return self._backend.collectives.gather(self._sender.address(), bytes)
                case SenderRequest():
                    return self._sender.handle(request.message)
                case PublishRequest():
                    return self._publish(request.step)
                case SnapshotRequest():
                    self._publisher.snapshot()
                    return self._publisher.version
                case SaveRequest():
                    return self._save(request.folder)
                case OffloadRequest():
                    for model in self._models:
                        model.offload()
                    return None
                case OnloadRequest():
                    for model in self._models:
                        model.onload()
                    return None
                case _:
                    assert_never(request)

    def _load_model(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> TrainModel:
        model = self._backend.load_model(folder, head=head, frozen=frozen)
        self._models.append(model)
        return model

    def _step(self, request: StepRequest) -> StepReport:
        profiling: AbstractContextManager[None] = nullcontext()
        if request.step in self._config.profile_steps:
            profiling = profiled(self._job.folder.profiles, step=request.step, rank=self._rank)
        held_before = self._publisher.seconds_held
        with profiling:
            started = time.monotonic()
            self._seed(request.step)
            lr_scale = self._config.lr_scale(request.step, self._job.steps)
            report = self._objective.step(self._decode(request.data), lr_scale)
            seconds = time.monotonic() - started

        if report.computed_tokens > _MUCH_RECOMPUTED * report.tree_tokens:
            self.warnings.append(
                f"The trainer computes over {_MUCH_RECOMPUTED} times the tokens that the step's tree has "
                '(train/computed_ratio). If the episodes branch, history = "sampled" keeps each in one sequence. '
                "Where the model can train on trees, raise trainer.micro_batch_tokens to hold a whole group."
            )
        metrics = {key: value for key, value in report.metrics.items() if math.isfinite(value)}
        metrics |= self._staleness_metrics(report.targets_by_version)
        held = self._publisher.seconds_held - held_before
        metrics["time/train"] = seconds - held
        metrics["time/publish"] = self._seconds_publishing + held
        self._seconds_publishing = 0.0
        return replace(report, metrics=metrics)

    def _publish(self, step: int) -> Future[Version]:
        started = time.monotonic()
        self._published_step = step
        version = self._publisher.begin(step)
        self._seconds_publishing = time.monotonic() - started
        return version

    def _offer(self, number: int, part: Delta) -> None:
        self._sender.offer(number, msgspec.msgpack.encode(part))

    def _decode(self, data: msgspec.Raw) -> Any:
        return rpc.decode(data, self._objective.data_type)

    def _staleness_metrics(self, targets_by_version: dict[int, int]) -> Metrics:
        """Say how many steps behind the policy the step's targets were sampled."""
        # A replay's versions are another run's, and only the first rank has the store.
        if not targets_by_version or self._job.replayed or self._rank != 0:
            return {}
        largest = 0
        total = 0
        for number, count in targets_by_version.items():
            staleness = self._published_step - self._store.version(number).step
            largest = max(largest, staleness)
            total += staleness * count
        return {"train/staleness_max": largest, "train/staleness_mean": total / sum(targets_by_version.values())}

    def _start_publisher(self) -> BackgroundPublisher:
        """Make the publisher and, if there are engines to feed, the sender that it hands each delta to."""
        policy = self._objective.policy
        context = PublisherContext(
            store=self._store,
            scratch=self._job.folder.scratch,
            snapshot_every=self._config.snapshot_every,
            export_weights=policy.export_weights,
            export_shards=policy.export_shards,
            collectives=self._backend.collectives,
            transform=self._export_transform(),
        )
        publisher = BackgroundPublisher(context, on_delta=self._offer)
        adapter = None
        if policy.adapter_config is not None and self._rank == 0:
            adapter = LoRAMetadata(policy.adapter_config, ModelFiles(Path(self._job.model)).fingerprint())
        publisher.start(self._job.version, adapter)
        if self._job.sender_host is not None:
            ranks = self._backend.collectives.size
            self._sender = self._config.weight_sync.sender(
                SenderContext(rank=self._rank, ranks=ranks, host=self._job.sender_host, tensors=context.tensors)
            )
        return publisher

    def _export_transform(self) -> ExportTransform:
        if self._config.quantization is None or self._config.lora is not None:
            return EXPORT
        return QuantizedExport(ModelFiles(Path(self._job.model)))

    def _save(self, folder: Path) -> Future[None]:
        folder.mkdir(parents=True, exist_ok=True)
        if self._rank == 0:
            write_record(folder / _STATE_FILE, {**self._objective.state(), "backend": self._config.backend.name})
        writes = [model.save(folder / name) for name, model in self._objective.trained_models().items()]
        if not all(isinstance(write, Future) for write in writes):
            raise LongreinError(
                f"The `save` of the backend {self._config.backend.name!r} must return a `concurrent.futures.Future`. "
                "If it writes its files before it returns, give one whose result is already set."
            )
        writes.append(self._publisher.idle())  # A run ends with a checkpoint, and so not before its last snapshot.

        def wait_for_writes() -> None:
            for write in writes:
                write.result()

        return self._checkpoint_waiter.submit(wait_for_writes)

    def _restore(self, folder: Path) -> None:
        try:
            saved = read_record(folder / _STATE_FILE, dict[str, Any], None)
            backend = saved.pop("backend", "fsdp")
            state = msgspec.convert(saved, dict[str, float])
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(
                f"Cannot read the checkpoint {folder}: {error}. Move it away to resume from the one before."
            ) from error
        if backend != self._config.backend.name:
            raise LongreinError(
                f'This run\'s checkpoint needs trainer.backend = "{backend}". To change the backend, start a new '
                "run from the model that `longrein export` gives."
            )
        self._objective.restore(state)
        for name, model in self._objective.trained_models().items():
            if model is self._objective.policy or (folder / name).exists():
                if self._job.checkpoint_source is not None:
                    self._job.checkpoint_source.fetch(folder, model.files_to_load(folder / name))
                model.load(folder / name)
            else:
                self.warnings.append(f"The checkpoint has no {name}, so one starts from the model.")

    def _seed(self, step: int) -> None:
        """Make the random state follow from the step alone, so it is the same on each rank, layout and resume."""
        torch.manual_seed((self._job.seed * 1_000_003 + step) % 2**32)


@contextmanager
def _errors_name_the_policy(job: TrainJob) -> Iterator[None]:
    """Say which of the `[policies]` an error is of, and make it one that ends the trainer."""
    try:
        yield
    except Exception as error:
        cause = known_cause(error)
        if cause is None:
            raise
        prefix = f"policies.{job.policy}: " if job.named_policy else ""
        raise LongreinError(f"{prefix}{cause}") from error
