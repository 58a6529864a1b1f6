"""The engines' half of the collective transport."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
from typing_extensions import override

from longrein.engines.clients.base import EngineClient
from longrein.engines.weight_sync.base import EngineReplica, ReceiverContext, TrainerLink, WeightReceiver, WeightUpdate
from longrein.engines.weight_sync.collective.messages import BroadcastRequest, EngineGroup, Rendezvous, TensorHashes
from longrein.engines.weight_sync.collective.proof import BroadcastProof
from longrein.engines.weight_sync.collective.routes import BroadcastRoutes
from longrein.telemetry.metrics import Metrics
from longrein.types.errors import Fault, LongreinError
from longrein.types.versions import Version

_MUSTER_SECONDS = 0.5
"""How long a broadcast waits for the engines that have not yet asked for it."""


@dataclass(kw_only=True)
class _Member:
    """One engine's place in the transport, for as long as both it and the trainer run."""

    client: EngineClient
    trainer: TrainerLink
    group: EngineGroup
    proof: BroadcastProof
    joined: EngineGroup | None
    """The group that the engine is in, which may still be an earlier trainer's."""
    paused_at: float = 0.0


@dataclass(kw_only=True)
class _Broadcast:
    """One pass of the ranks over the model, and the engines that take it."""

    trainer: TrainerLink
    members: dict[int, _Member] = field(default_factory=dict)
    everyone_asked: asyncio.Event = field(default_factory=asyncio.Event)
    version: asyncio.Future[Version] = field(default_factory=asyncio.Future)
    """It is known when the broadcast begins. From then on, no engine can be added."""
    hashes: asyncio.Future[dict[str, TensorHashes]] = field(default_factory=asyncio.Future)
    """They are known when the ranks have finished."""

    def request(self) -> BroadcastRequest:
        members = self.members.values()
        return BroadcastRequest(
            groups=[member.group for member in members],
            watched=sorted({name for member in members for name in member.proof.watched}),
            exact=sorted({name for member in members for name in member.proof.exact}),
        )


class CollectiveReceiver(WeightReceiver):
    """The half that tells the ranks and the engines to meet, and never touches a weight itself.

    Engines that ask at about the same time share one broadcast. `prepare` pauses an engine and has it take that, and
    `activate` lets it go on. An engine that fails in between is never resumed, since it may hold parts of two versions.
    The pool starts it again, and it takes a later broadcast.
    """

    holds_trainer: ClassVar[bool] = True

    def __init__(self, context: ReceiverContext, *, timeout: float) -> None:
        super().__init__(context)
        self._patience = 2 * timeout  # The ranks may first wait out the time-out of another engine.
        self._members: dict[int, _Member] = {}
        self._next_broadcast: _Broadcast | None = None
        self._broadcasting = set[asyncio.Task[None]]()
        self._longest_pause = 0.0

    @override
    async def prepare(self, engine: EngineReplica, update: WeightUpdate) -> Version:
        assert update.trainer is not None, "Only a trainer's versions are broadcast."
        rendezvous = [msgspec.json.decode(address, type=Rendezvous) for address in update.trainer.addresses]
        member = await self._member_for(engine, update.trainer, rendezvous)
        broadcast = self._ask_for_broadcast(member)
        version = await asyncio.shield(broadcast.version)

        routes = BroadcastRoutes.of(engine.client, self._patience)
        if member.joined != member.group:
            await routes.join(member.group, rendezvous[member.group.sender], replacing=member.joined)
            member.joined = member.group
        keep_kv = self.context.engine.kv == "keep" and engine.serving
        await engine.announce_pause()
        member.paused_at = time.monotonic()
        await engine.client.pause(keep_kv=keep_kv)
        await routes.receive(member.group, rendezvous[0].buckets, version.number, keep_kv=keep_kv)
        try:
            async with asyncio.timeout(self._patience):
                hashes = await asyncio.shield(broadcast.hashes)
        except TimeoutError:
            raise Fault(f"The trainer did not finish the broadcast of version {version.number}.") from None
        await member.proof.check(version.number, hashes)
        return version

    @override
    async def activate(self, engine: EngineReplica, version: Version) -> str | None:
        await engine.client.resume()
        self._longest_pause = max(self._longest_pause, time.monotonic() - self._members[engine.number].paused_at)
        return None

    @override
    def take_metrics(self, version: Version) -> Metrics:
        metrics = super().take_metrics(version)
        metrics["weights/pause_seconds"] = self._longest_pause
        self._longest_pause = 0.0
        return metrics

    @override
    async def close(self) -> None:
        for task in self._broadcasting:
            task.cancel()

    async def _member_for(self, engine: EngineReplica, trainer: TrainerLink, rendezvous: list[Rendezvous]) -> _Member:
        member = self._members.get(engine.number)
        if member is not None and member.client is engine.client and member.trainer is trainer:
            return member
        shapes: dict[str, tuple[int, ...]] = {}
        for bucket in rendezvous[0].buckets:
            shapes.update(zip(bucket.names, bucket.shapes, strict=True))
        workers = await engine.client.checksums(None)
        group = EngineGroup(
            engine=engine.number,
            sender=engine.number % len(rendezvous),
            name=f"longrein-{secrets.token_hex(16)}",
            workers=len(workers),
        )
        proof = BroadcastProof(engine.client, workers, shapes)
        joined = member.joined if member is not None and member.client is engine.client else None
        member = _Member(client=engine.client, trainer=trainer, group=group, proof=proof, joined=joined)
        self._members[engine.number] = member
        return member

    def _ask_for_broadcast(self, member: _Member) -> _Broadcast:
        """Add an engine to the broadcast that has not yet begun, or to a new one."""
        broadcast = self._next_broadcast
        if broadcast is None or broadcast.version.done() or broadcast.trainer is not member.trainer:
            broadcast = _Broadcast(trainer=member.trainer)
            self._next_broadcast = broadcast
            task = asyncio.create_task(self._run(broadcast))
            self._broadcasting.add(task)
            task.add_done_callback(self._broadcasting.discard)
        broadcast.members[member.group.engine] = member
        if len(broadcast.members) == self.context.engine.engine_count:
            broadcast.everyone_asked.set()
        return broadcast

    async def _run(self, broadcast: _Broadcast) -> None:
        """Have the ranks broadcast between two steps. No engine's task does it, as the others must outlive that one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_MUSTER_SECONDS):
                await broadcast.everyone_asked.wait()
        try:
            async with broadcast.trainer.between_steps() as version:
                broadcast.version.set_result(version)
                answer = await broadcast.trainer.call_senders(msgspec.json.encode(broadcast.request()))
        except LongreinError as error:
            # An engine that has begun to receive finds out by itself, when its own call fails or times out.
            if not broadcast.version.done():
                broadcast.version.set_exception(error)
            return
        broadcast.hashes.set_result(msgspec.json.decode(answer, type=dict[str, TensorHashes]))
