"""The interface of a weight transport. See docs/explanation/weight-sync.md."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pydantic import ValidatorFunctionWrapHandler, model_validator

from longrein.config.plugins import Plugin
from longrein.engines.config import Engine
from longrein.engines.failed_proof import ProofRecorder
from longrein.telemetry.metrics import Metrics
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.store import WeightStore

if TYPE_CHECKING:  # Every trainer rank imports this module, and has no use for an HTTP client.
    from longrein.engines.clients.base import EngineClient
    from longrein.engines.sidecar_client import SidecarClient

TakeSnapshot = Callable[[], Awaitable[Version]]
"""A request to the trainer to store its newest version whole. It returns that version."""


@dataclass(frozen=True, kw_only=True)
class SenderContext:
    """What the trainer's half of a transport is made from, on one rank."""

    rank: int
    """This rank's number, from 0."""
    ranks: int
    """How many ranks the trainer has."""
    host: str
    """The address on which the rank may listen: loopback on one machine, and its node's address on a cluster."""
    tensors: Callable[[], Iterable[NamedTensor]]
    """The policy's present weights, whole and as they are published. Every rank must go through all of them."""


class WeightSender:
    """The trainer's half of a transport. Each rank has one, for as long as its process runs.

    The trainer puts every version in the run's weight store, whatever the transport. So this class, which sends
    nothing, serves a transport that reads the store. A subclass overrides what it needs in order to go round it.
    """

    def address(self) -> bytes:
        """Say how this rank is reached, in any form that the receiver understands. It is asked once, at the start."""
        return b""

    def offer(self, number: int, part: bytes) -> None:
        """Take this rank's part of the delta of version `number`, before the receiver hears of that version.

        It is called on another thread while the next step trains, and must not wait for an engine.
        """

    def handle(self, message: bytes) -> bytes:
        """Act on a message from the receiver, between two steps. Every rank gets it, and rank 0's answer goes back.

        An error ends the trainer, so the loss of an engine must not raise one.
        """
        raise NotImplementedError(f"{type(self).__name__} takes no messages.")


class TrainerLost(LongreinError):
    """The trainer that published a version has ended. The engine is left as it is, until the next trainer's version."""


class TrainerLink(Protocol):
    """The trainer that published a version, as the engines' half of a transport reaches it.

    A trainer that is started again has another link, and the calls of the old one raise `TrainerLost`.
    """

    @property
    def addresses(self) -> Sequence[bytes]:
        """What each rank's `WeightSender.address` gave, in the order of the ranks."""

    async def wait_until_stored(self) -> None:
        """Wait until the files of the versions published so far are in the store. Their records always are."""

    def between_steps(self) -> AbstractAsyncContextManager[Version]:
        """Keep the trainer from taking a step for the length of the block, and yield the version that it holds."""

    async def call_senders(self, message: bytes) -> bytes:
        """Pass a message to every rank's `WeightSender.handle`, and return rank 0's answer."""


@dataclass(frozen=True, kw_only=True)
class ReceiverContext:
    """What the engines' half of a transport is made from."""

    store: WeightStore
    """The policy's versions."""
    engine: Engine
    """The policy's `[engine]` table."""
    max_staleness: int = 0
    """How many versions behind the newest an episode may still be sampling from."""


@dataclass(frozen=True, kw_only=True)
class EngineReplica:
    """One running engine, as a transport sees it during an update."""

    number: int
    """Its place among the policy's engines, from 0. It keeps the number when it is restarted."""
    client: "EngineClient"
    """A client of the engine's own HTTP routes. It is another object after each restart."""
    sidecars: "list[SidecarClient]"
    """A client of the sidecar on each of its nodes. Only the first sidecar talks to the engine."""
    serving: bool
    """Whether it takes calls. It does not while it catches up after a start, or sleeps."""
    announce_pause: Callable[[], Awaitable[None]]
    """Call this before pausing the engine, so that new episodes go to the others until the update has ended."""


@dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """A version that the engines should hold."""

    version: Version
    take_snapshot: TakeSnapshot
    """Asks the trainer that published it for a whole copy, if what it published is lost or damaged."""
    trainer: TrainerLink | None = None
    """The ranks that published it. It is None for a version that comes from the store alone, such as an adapter's."""


class WeightReceiver(ABC):
    """The engines' half of a transport: it brings one engine at a time to a version.

    The orchestrator has one for each policy that has versions. The `EnginePool` calls it for every engine that is
    behind, and for several at once. Such an engine may have just started, or have missed any number of versions. If a
    call raises a `LongreinError`, the engine is started again and the update is repeated.
    """

    holds_trainer: ClassVar[bool] = False
    """Whether the next step waits until the engines have a version. Set it if they get that between steps."""

    def __init__(self, context: ReceiverContext) -> None:
        self.context = context
        self._proofs = ProofRecorder(context.store)

    @abstractmethod
    async def prepare(self, engine: EngineReplica, update: WeightUpdate) -> Version:
        """Bring the weights to the engine's machines, if possible while it goes on serving its old ones.

        A colocated engine may be asleep meanwhile. So a transport that uses the engine itself here must refuse those.

        Returns the version that is ready there, which may be a later one than was asked for.
        """

    @abstractmethod
    async def activate(self, engine: EngineReplica, version: Version) -> str | None:
        """Make the engine sample from the prepared version, whole or not at all, and report its number from then on.

        If the version is a LoRA adapter, returns the name under which the engine now holds it. Otherwise returns None.
        """

    def take_metrics(self, version: Version) -> Metrics:
        """Return the metrics for the step that published `version`. Those of the engines count from the last call."""
        return {"weights/version": version.number}

    async def close(self) -> None:  # noqa: B027  # Not every transport holds something.
        """Release whatever the transport holds. The engines have stopped by then."""

    async def update(
        self, engine: EngineReplica, update: WeightUpdate, awake: AbstractAsyncContextManager[None]
    ) -> tuple[Version, str | None]:
        """Prepare and activate, and record for the audit if the engine turns out not to hold the weights.

        The pool calls this, and a transport does not override it. The engine has its GPUs inside `awake`. Returns the
        version and what `activate` gave.
        """
        with self._proofs.recording(update.version):
            version = await self.prepare(engine, update)
            async with awake:
                return version, await self.activate(engine, version)


class WeightSync(Plugin):
    """A way to move each new version of the weights from the trainer to the engines.

    It has two halves, which run in different processes: a `WeightSender` in each trainer rank, and a `WeightReceiver`
    in the orchestrator. This class holds their settings and makes both.
    """

    entry_points: ClassVar[str] = "longrein.weight_syncs"
    default_kind: ClassVar[str] = "delta"

    @model_validator(mode="wrap")
    @classmethod
    def _from_kind_alone(cls, table: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return handler({"kind": table} if isinstance(table, str) else table)

    def sender(self, context: SenderContext) -> WeightSender:
        """Make the trainer's half, for one rank. By default it sends nothing, and the receiver reads the store."""
        return WeightSender()

    @abstractmethod
    def receiver(self, context: ReceiverContext) -> WeightReceiver:
        """Make the engines' half, for one policy."""

    def check_engine(self, engine: Engine, *, lora: bool, quantized: bool) -> None:
        """Raise `ValueError` if the transport cannot serve these engines.

        With `lora`, the versions are adapters. With `quantized`, the engines hold the model in FP8 or INT4.
        """

    def check_installed(self) -> None:
        """Raise `LongreinError` if the transport could not start on this machine."""

    def for_engine(self, engine: Engine) -> Engine:
        """Return the engines' settings with whatever the transport needs them to be started with."""
        return engine
