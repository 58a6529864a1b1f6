"""The interface of a training backend. Nothing in it is torch.

A `Backend` is the config that `trainer.backend` names. In each of the trainer's processes, it builds a
`BackendRuntime`, which loads any number of `TrainModel`s. Every process makes each call, with the same arguments.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import (
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from longrein.config.plugins import Plugin
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.layouts import ParallelLayout
from longrein.types.errors import LongreinError
from longrein.weights.export import ExportTransform
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.publisher import ObjectCollectives, ShardedExport, SingleRank

if TYPE_CHECKING:
    from longrein.trainer.backends.shared_base import SharedBase
    from longrein.trainer.config import BackendConfig

Head = Literal["tokens", "scalar"]
"""What a model gives for a target: its token's logprob, or one number, as a critic or a reward model does."""

OPTIONAL_SETTINGS = (
    "ranks",
    "tensor_parallel",
    "context_parallel",
    "pipeline_parallel",
    "expert_parallel",
    "precision",
    "activation_checkpointing",
    "cpu_offload",
    "micro_batch_tokens",
    "quantization",
    "lora",
    "draft_head",
)
"""The keys of `[trainer]` that a backend may lack. It must obey `betas`, `weight_decay` and `max_grad_norm`."""


class TrainModel(ABC):
    """One model in a backend, with its gradient and its AdamW optimizer.

    The backend decides how a batch is cut and what runs on which rank, and no result may depend on that. The model
    computes with exactly the values that `export_weights` gives, so that it scores what the engines sample from.
    """

    tree_unsupported_reason: str | None = None
    """Why the model runs one sequence at a time and shares no prefix, if it does. The user is told."""
    adapter_config: dict[str, Any] | None = None
    """The contents of peft's `adapter_config.json`, if what is trained is a LoRA adapter."""

    @abstractmethod
    def forward(self, batch: Batch) -> BatchOutput:
        """Score the batch's targets, without gradients."""

    def forward_base(self, batch: Batch) -> BatchOutput:
        """Score the batch with the LoRA adapter off. Only a backend that supports `lora` needs to define it."""
        raise NotImplementedError

    @abstractmethod
    def forward_backward(self, batch: Batch, loss_gradient: LossGradient) -> BatchOutput:
        """Score the batch, and add the loss's gradient to what has been accumulated. Nothing is averaged."""

    @abstractmethod
    def optim_step(self, learning_rate: float) -> float:
        """Clip the accumulated gradient, apply it and clear it. Return its norm from before the clipping.

        If the norm is not finite, the gradient is cleared and nothing else changes.
        """

    @abstractmethod
    def save(self, folder: Path) -> Future[None]:
        """Create the folder, and write the weights and the optimizer's state there, as they are at this call.

        The writing may go on in the background. The future is done once this rank's files are whole.
        """

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Read what `save` wrote, in this layout or any other."""

    def files_to_load(self, folder: Path) -> list[Path]:
        """List the files of a checkpoint that `load` will read on this rank, which by default are all of them.

        A cluster's node downloads only those. At this call, each safetensors file has only its header.
        """
        return list(filter(Path.is_file, folder.rglob("*")))

    @abstractmethod
    def export_weights(self) -> Iterator[NamedTensor]:
        """Yield the whole model in bf16 under its Hugging Face names, or only the adapter under peft's.

        Every rank yields the same tensors in the same order, and the caller always reads to the end.
        """

    def export_shards(self, transform: ExportTransform) -> ShardedExport | None:
        """Return a way for each rank to publish its own shards while training goes on, if the backend has one.

        With None, each version is made from `export_weights`, and the trainer waits for that.
        """
        return None

    def offload(self) -> None:
        """Move the weights and the optimizer's state to the host, and give the device's memory back to the system.

        It is called between steps, when there is no gradient. Until `onload`, only `save` is called, and must work
        without the device. Only a backend that `supports_colocation` needs to define the two.
        """
        raise NotImplementedError

    def onload(self) -> None:
        """Move back to the device what `offload` moved. A `save` may still be writing."""
        raise NotImplementedError


class BackendRuntime(ABC):
    """A backend as it runs in one of the trainer's processes, once that has joined the others."""

    collectives: ObjectCollectives = SingleRank()
    """How the processes exchange small values. A backend that has several processes sets its own."""
    data_parallel: ObjectCollectives = SingleRank()
    """The processes among which a step's episodes are divided. By default there is no division, and each reads all.

    A backend that sets it gets batches for which `Batch.is_divided` is true.
    """
    warnings: Sequence[str] = ()
    """What the user should be told about the way in which the backend has started."""

    @abstractmethod
    def load_model(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> TrainModel:
        """Load the Hugging Face model in `folder`. A frozen one has no optimizer and no adapter, and only scores.

        The folder is quantized only if the backend supports `quantization`, and the model is then to compute with it.
        """

    def load_shared_base(self, folder: Path) -> "SharedBase":
        """Load a frozen model on which many adapters train. Only the Tinker server needs this."""
        raise LongreinError("This trainer.backend cannot train several adapters on one base. Remove the key.")


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """What one of the trainer's processes is told as it starts."""

    rank: int = 0
    """The number of this process, from 0 up to what `Backend.process_count` returned."""
    rendezvous: str
    """The file:// or tcp:// URL at which the processes find each other."""
    gpu: int = 0
    """Which of the GPUs that the process sees is its own, if each process has one."""
    seed: int = 0
    """The run's seed, for any weights that start at random."""


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A model's numbers of parameters, from which a backend estimates its memory."""

    total: int
    """The parameters of the whole model, without any adapter."""
    trained: int
    """Those that are trained: all of them, an adapter's, or 0 for a frozen model."""
    embeddings: int
    """Those of the embedding and of the head, which count once if they are tied."""
    head: int
    """Those of the head alone."""
    routed_experts: int
    """Those of the experts that routers choose among."""
    largest_layer: int
    """Those of the largest layer."""

    @property
    def is_frozen(self) -> bool:
        """Whether the model's own weights stay as they are, as they do under an adapter."""
        return self.trained != self.total


@dataclass(frozen=True, kw_only=True)
class RankMemory:
    """The bytes that one model takes on one rank, apart from its activations."""

    weights: float
    """The weights that the rank holds."""
    optimizer: float
    """The gradients and the optimizer's state."""
    gathered: float = 0.0
    """The weights and gradients of other ranks that it holds for a moment, during a pass."""
    gradients: float = 0.0
    """The part of `optimizer` that is gradients, which a colocated trainer does not keep on the host."""


class Backend(Plugin):
    """What holds the trainer's models and computes their gradients.

    The fields of a subclass are the backend's own options, which go in `[trainer.backend]`. A backend with none is
    chosen by `backend = "kind"` alone. The class is also imported by processes that do no training, so it should import
    its framework only in `build`.
    """

    entry_points = "longrein.backends"
    default_kind = "fsdp"

    supported_settings: ClassVar[frozenset[str]] = frozenset()
    """Which of the optional keys of `[trainer]` the backend obeys. Any other is refused unless it has its default."""
    supports_colocation: ClassVar[bool] = False
    """Whether the backend's models have `offload` and `onload`, which `engine.colocate` needs."""

    @abstractmethod
    def build(self, config: "BackendConfig", context: RankContext) -> BackendRuntime:
        """Start the backend in one of the trainer's processes, and wait for the others."""

    def process_count(self, layout: ParallelLayout) -> int:
        """Return how many processes to start. By default there is one for each rank."""
        return layout.ranks

    def check_installed(self) -> None:
        """Raise a `LongreinError` that says what to install, if a library is missing."""

    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        """Explain why a model with this config.json cannot train in this layout, or return None if it can.

        This is asked before any weights are downloaded. The reason is a sentence without its period.
        """
        return None

    def check_model(self, config: "BackendConfig", folder: Path, *, head: Head) -> None:
        """Raise a `LongreinError` if the backend cannot train the model in a folder that has no weights yet.

        This is asked once before a download, and by `longrein doctor`. Unlike `layout_unsupported_reason` it may take
        seconds, for example to build the model with no data.
        """

    def suits_mixture(self, model_type: str) -> bool:
        """Return whether `longrein doctor` should suggest this backend's expert parallelism for such a model."""
        return False

    def estimate_memory(self, layout: ParallelLayout, model: ModelSize, *, value_bytes: int) -> RankMemory:
        """Estimate a rank's memory for `longrein doctor`. `value_bytes` is 2 for bf16 arithmetic, and 4 for fp32.

        By default, every rank is taken to hold the whole model, with fp32 masters, gradients and AdamW's two moments.
        """
        return RankMemory(weights=model.total * value_bytes, optimizer=model.trained * 16)

    @property
    def name(self) -> str:
        """The kind without the folder of its file, which stays the same wherever the run is moved."""
        return Path(self.kind).name

    @model_validator(mode="wrap")
    @classmethod
    def _from_kind_alone(cls, table: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        return handler({"kind": table} if isinstance(table, str) else table)

    @model_serializer(mode="wrap")
    def _to_kind_alone(self, handler: SerializerFunctionWrapHandler) -> Any:
        return handler(self) if len(type(self).model_fields) > 1 else self.kind


def installed_backends() -> list[Backend]:
    """Return each backend that has a registered name and needs no options."""
    backends = []
    for kind in sorted(entry_points(group=Backend.entry_points).names):
        try:
            backends.append(Backend.model_validate(kind))
        except ValueError:  # Only a run that chooses this backend needs to hear of what it lacks.
            continue
    return backends


def advice_for(setting: str) -> str:
    """Name the backends that support an optional key, as the end of a sentence such as "lora needs ..."."""
    kinds = [f'"{backend.kind}"' for backend in installed_backends() if setting in backend.supported_settings]
    return f"trainer.backend = {' or '.join(kinds)}"
