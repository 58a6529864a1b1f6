"""The interface of a weight transport. See docs/explanation/weight-sync.md."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from longrein.config.plugins import Plugin
from longrein.engines.config import Engine
from longrein.engines.failed_proof import ProofRecorder
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.publisher import PublisherContext
from longrein.weights.store import WeightStore

if TYPE_CHECKING:  # Every trainer rank imports this module, and has no use for an HTTP client.
    from longrein.engines.clients.base import EngineClient
    from longrein.engines.sidecar_client import SidecarClient

TakeSnapshot = Callable[[], Awaitable[Version]]
"""A request to the trainer to store its newest version whole. It returns that version."""


class WeightPublisher(Protocol):
    """The trainer's half of a transport: it turns the policy's present weights into a numbered version.

    Each rank has one, and every rank makes each call. Whatever else it sends, it must put each version in the run's
    weight store, from which a run resumes, an audit re-scores and a new engine catches up. `StorePublisher` does that.
    """

    @property
    def version(self) -> Version:
        """The newest version."""

    def start(self, number: int, adapter: LoRAMetadata | None = None) -> Version:
        """Take the weights that training starts from. In a resumed run they must be those of version `number`."""

    def publish(self, step: int) -> Version:
        """Make the next version from the weights after `step`. The trainer waits for this, but not for the engines."""

    def snapshot(self) -> None:
        """Store the newest version whole, because an engine could not be brought to it otherwise."""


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
    """A client of the engine's own HTTP routes."""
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


class WeightReceiver(ABC):
    """The engines' half of a transport: it brings one engine at a time to a version.

    The orchestrator has one for each policy that has versions. The `EnginePool` calls it for every engine that is
    behind, and for several at once. Such an engine may have just started, or have missed any number of versions. If a
    call raises a `LongreinError`, the engine is started again and the update is repeated.
    """

    def __init__(self, context: ReceiverContext) -> None:
        self.context = context
        self._proofs = ProofRecorder(context.store)

    @abstractmethod
    async def prepare(self, engine: EngineReplica, update: WeightUpdate) -> Version:
        """Bring the weights to the engine's machines, while it goes on serving its old ones.

        A colocated engine may be asleep meanwhile, so this must not use the engine's GPUs.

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

    It has two halves, which run in different processes: a `WeightPublisher` in each trainer rank, and a
    `WeightReceiver` in the orchestrator. This class holds their settings and makes both.
    """

    entry_points: ClassVar[str] = "longrein.weight_syncs"
    default_kind: ClassVar[str] = "delta"

    @abstractmethod
    def publisher(self, context: PublisherContext) -> WeightPublisher:
        """Make the trainer's half, for one rank."""

    @abstractmethod
    def receiver(self, context: ReceiverContext) -> WeightReceiver:
        """Make the engines' half, for one policy."""
