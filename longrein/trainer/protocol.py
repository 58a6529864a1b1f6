"""What a run asks of its trainer's ranks, and what they answer. Episodes travel as ids. This imports no torch."""

import enum
from pathlib import Path

import msgspec

from longrein.runtime.remote_folder import RemoteFolder
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.types.turns import DEFAULT_POLICY, PolicyId

TRAIN_WORKER_MODULE = "longrein.trainer"
"""The module that a rank of a training run executes."""


class TrainJob(msgspec.Struct, frozen=True, kw_only=True):
    """What a trainer is started for: one model, one objective, and the state to begin from."""

    run_dir: str
    model: str
    """The folder of the model to train, in the form that engines start from, which may be quantized."""
    objective: str = "rl"
    """A name in the entry points `longrein.objectives`, or "module:Class" or "file.py:Class"."""
    steps: int = 1
    """The length of the whole run, over which the learning rate decays."""
    seed: int = 0
    teacher: str | None = None
    """The folder of the model to distill from."""
    replayed: str | None = None
    """The folder of the run whose episodes are trained, if that is another run."""
    checkpoint: str | None = None
    """The folder of the checkpoint to resume from."""
    checkpoint_source: RemoteFolder | None = None
    """Where the checkpoint's files are, if `checkpoint` is only their outline."""
    version: int = 0
    """The number of the version that the checkpoint, or else the model, holds."""
    policy: PolicyId = DEFAULT_POLICY
    """The id of the policy that is trained."""
    named_policy: bool = False
    """True if the policy is an entry of `[policies]`, and so has its own folders and only its own turns."""
    replayed_policy: PolicyId | None = None
    """In a replay of a run with `[policies]`, the one whose turns are trained."""
    sender_host: str | None = None
    """The address at which engine hosts reach the rank. With None there are no engines, and it opens no port."""

    @property
    def folder(self) -> PolicyFolder:
        """The trained policy's part of the run's folder."""
        return PolicyFolder(run=RunFolder(Path(self.run_dir)), id=self.policy, named=self.named_policy)

    @property
    def turn_filter(self) -> PolicyId | None:
        """The id of the policy whose turns are trained, or None for all turns."""
        return self.replayed_policy if self.replayed else self.folder.turn_filter


class ExampleBranch(msgspec.Struct, frozen=True, kw_only=True):
    """One token sequence of a supervised example."""

    ids: bytes
    """The token ids, as int32."""
    spans: list[tuple[int, int]]
    """The ranges of `ids` that are targets, in order. A scalar head is read at the token before its target."""


Example = list[ExampleBranch]
"""One row of supervised data: the branches of a chat, or a chosen and a rejected chat."""


class SkipReason(enum.Enum):
    """Why a step left out an optimizer update."""

    NON_FINITE_GRADIENT = "non-finite gradient"
    """The gradient had a NaN or an infinity, so it was dropped."""
    ALL_TRUNCATED = "all truncated"
    """Every episode was cut short, and `overlong.drop_truncated` left them all out."""
    NO_GROUP = "no group"
    """No group had two episodes in which the policy had a turn."""


class StepReport(msgspec.Struct, frozen=True, kw_only=True):
    """What one training step did. Decisions are made on its fields, and never on its `metrics`."""

    updates: int
    """The optimizer updates that were made. With none, the policy's weights have not moved."""
    skipped_updates: int = 0
    """The updates that were dropped because their gradient was not finite."""
    skip_reason: SkipReason | None = None
    """Set if an update was dropped, or if none was made."""
    episodes: int = 0
    """The episodes, or supervised examples, that the step used."""
    computed_tokens: int = 0
    """The tokens that went through the policy with gradients."""
    tree_tokens: int = 0
    """What `computed_tokens` would be if every shared prefix were computed only once."""
    targets_by_version: dict[int, int] = {}
    """How many of the step's targets each weight version sampled. It is empty for data that was not sampled."""
    metrics: Metrics = {}
    """Figures for the log."""


class StepRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A request to train on one step's data. The result is a `StepReport`."""

    step: int
    data: msgspec.Raw
    """An encoded value of the objective's `data_type`."""


class EvaluateRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A request to score held-out data without training. The result is its metrics."""

    data: msgspec.Raw
    """An encoded value of the objective's `data_type`."""


class VersionRequest(msgspec.Struct, frozen=True, tag=True):
    """A request for the `Version` that was last published or loaded."""


class SharesRequest(msgspec.Struct, frozen=True, tag=True):
    """A request for the `StepShare` that each of the trainer's processes reads, as a list."""


class SenderAddressesRequest(msgspec.Struct, frozen=True, tag=True):
    """A request for the address of each rank's `WeightSender`. The result is a list of bytes."""


class SenderRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A message for each rank's `WeightSender`. The result is its answer, as bytes."""

    message: bytes


class PublishRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A request to store the present weights as a new version.

    The result is that `Version`. It comes once the version is stored, which may be after later requests have begun.
    """

    step: int


class SnapshotRequest(msgspec.Struct, frozen=True, tag=True):
    """A request to store the last version whole, and not only as a delta. The result is that `Version`."""


class SaveRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A request to write a checkpoint. It is answered once the files are whole, which may be after later requests."""

    folder: Path


class OffloadRequest(msgspec.Struct, frozen=True, tag=True):
    """A request to move every model's state to the host. Until an `OnloadRequest`, the ranks can only save."""


class OnloadRequest(msgspec.Struct, frozen=True, tag=True):
    """A request to move the state that was offloaded back to the devices."""


TrainRequest = (
    StepRequest
    | EvaluateRequest
    | VersionRequest
    | SharesRequest
    | SenderAddressesRequest
    | SenderRequest
    | PublishRequest
    | SnapshotRequest
    | SaveRequest
    | OffloadRequest
    | OnloadRequest
)
