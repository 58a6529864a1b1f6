"""The controller's side of rollout on a Ray cluster: it keeps the workers alive, and gives each attempt to one."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from longrein.engines.router import EngineState
from longrein.gateway.episodes import EpisodeRegistry
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.launchers.ray.actors import ActorClient, ActorFactory
from longrein.orchestrator.launchers.ray.gateway import GatewayActor, GatewayActorSpec, GatewayEndpoint, describe_policy
from longrein.orchestrator.launchers.ray.placement import ActorPlacement, Reservation
from longrein.orchestrator.launchers.ray.worker import WorkerActor, WorkerActorSpec
from longrein.orchestrator.policy_runtime import PolicyRuntimes
from longrein.rollout.attempt import AttemptResult
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.supervise import MarkHealthy, RestartPolicy, supervise
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.trajectories.writer import Parcel
from longrein.types.episodes import EpisodeSettings, Outcome
from longrein.types.errors import Fault, LongreinError
from longrein.types.turns import PolicyId

_EPISODES_PER_FETCH = 32
_UNCLAIMED_SECONDS = 3600
"""An ended episode that no attempt has asked for by then is fetched all the same."""
_NODE_CHECK_SECONDS = 5
_LOSS_NOTICE_SECONDS = 1
"""The time that the pool gets to notice a lost worker, so that a retry does not go to it again."""


class EpisodeFetcher:
    """Moves ended episodes from one gateway to the controller's store.

    The gateway deletes an episode only once it is stored here, so the death of either side loses none. One fetch runs
    at a time, and the episodes that end meanwhile share the next.
    """

    def __init__(self, gateway: ActorClient, episodes: EpisodeRegistry) -> None:
        self._gateway = gateway
        self._episodes = episodes
        self._waiting: dict[str, None] = {}
        """The ids that are still to be fetched, oldest first."""
        self._fetching = asyncio.Lock()

    async def fetch(self, episode_id: str) -> None:
        """Return once this episode is in the controller's store."""
        self._waiting[episode_id] = None
        async with self._fetching:
            if episode_id in self._waiting:
                oldest = itertools.islice(self._waiting, _EPISODES_PER_FETCH)
                moved = await self._move([episode_id, *oldest], _UNCLAIMED_SECONDS)
                self._gateway.notify("forget", moved)

    async def fetch_all(self) -> None:
        """Fetch every episode that has ended at the gateway."""
        async with self._fetching:
            while moved := await self._move([], unclaimed_seconds=0):
                await self._gateway.call("forget", moved)

    async def _move(self, episode_ids: list[str], unclaimed_seconds: float) -> list[str]:
        """Move one parcel, which begins with the first of these episodes, and return the ids that it had."""
        parcel: Parcel = await self._gateway.call("pack", episode_ids, unclaimed_seconds)
        await self._episodes.import_ended(parcel.episode_ids, parcel.data)
        for episode_id in parcel.episode_ids:
            self._waiting.pop(episode_id, None)
        return parcel.episode_ids


@dataclass(kw_only=True, eq=False)
class _LiveWorker:
    """A worker that takes attempts now."""

    actor: ActorClient
    fetcher: EpisodeFetcher
    open_attempts: int = 0


class RayWorkerPool:
    """An `EpisodeWorker` whose attempts run on a cluster's rollout workers.

    Each bundle of the reservation holds a worker and its gateway. If either is lost, both start again, and the attempts
    that were open there end as faults, which the runner tries again on another worker.
    """

    def __init__(
        self,
        actors: ActorFactory,
        reservation: Reservation,
        *,
        config: RunConfig,
        run: RunFolder,
        policies: PolicyRuntimes,
        episodes: EpisodeRegistry,
    ) -> None:
        self._actors = actors
        self._reservation = reservation
        self._config = config
        self._run = run
        self._policies = policies
        self._episodes = episodes
        self._live: set[_LiveWorker] = set()
        self._changed = asyncio.Condition()
        self._attempt_keys = itertools.count()

    async def run(self) -> None:
        """Start the workers and keep them running, until this is cancelled or they cannot be kept."""
        async with asyncio.TaskGroup() as tasks:
            for number in range(self._reservation.count):
                tasks.create_task(self._supervise(number))
            await self._fail_if_all_stay_lost()

    async def wait_for_all(self) -> None:
        """Wait until every worker takes attempts."""
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._live) == self._reservation.count)

    @asynccontextmanager
    async def attempt(self, task: Task, settings: EpisodeSettings) -> AsyncIterator["RayAttempt"]:
        """Open an attempt. The worker has the task already, and finds it by the id in `settings`."""
        attempt = RayAttempt(self, next(self._attempt_keys), settings)
        try:
            yield attempt
        finally:
            attempt.close()

    async def least_busy(self) -> _LiveWorker:
        """Return the worker with the fewest open attempts, once there is any."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._live)
            return min(self._live, key=lambda worker: worker.open_attempts)

    async def _supervise(self, number: int) -> None:
        async def warn(cause: LongreinError) -> None:
            log.warning(f"Worker {number} and its gateway start again. {cause}")

        try:
            await supervise(partial(self._run_worker, number), RestartPolicy(), on_restart=warn)
        except LongreinError as cause:  # As a `ProcessLost`, it would send the run back to a checkpoint.
            raise LongreinError(str(cause)) from cause

    async def _run_worker(self, number: int, mark_healthy: MarkHealthy) -> None:
        """Start one worker with its gateway, and offer it for attempts. This ends only by failing."""
        bundle = self._reservation.placement(number)
        worker_placement = replace(bundle, cpus=bundle.cpus / 2)
        gateway_placement = replace(worker_placement, devices={})
        async with (
            self._running_gateway(number, gateway_placement) as (gateway, endpoint),
            self._fetching_from(gateway) as fetcher,
            self._actors.create(WorkerActor, worker_placement, f"worker {number}") as actor,
            actor.serving(WorkerActorSpec(config_table=self._config.as_table(), gateway=endpoint)) as agent_secrets,
        ):
            await gateway.call("hide", agent_secrets)
            mark_healthy()
            worker = _LiveWorker(actor=actor, fetcher=fetcher)
            async with self._changed:
                self._live.add(worker)
                self._changed.notify_all()
            try:
                await asyncio.Future()
            finally:
                self._live.remove(worker)

    @asynccontextmanager
    async def _running_gateway(
        self, number: int, placement: ActorPlacement
    ) -> AsyncIterator[tuple[ActorClient, GatewayEndpoint]]:
        """Run a gateway, whose routers each policy's engine pool keeps informed."""
        configs = self._config.policies_by_id
        async with self._actors.create(GatewayActor, placement, f"gateway {number}") as gateway:

            async def announce(policy_id: PolicyId, engines: list[EngineState]) -> None:
                with suppress(Fault):  # The gateway's loss is its supervisor's business, and not the engines'.
                    await gateway.call("announce", policy_id, engines)

            policies = [await describe_policy(policy, configs[policy.id]) for policy in self._policies]
            spec = GatewayActorSpec(number=number, run_record=self._run.record_file.read_bytes(), policies=policies)
            async with gateway.serving(spec) as endpoint, AsyncExitStack() as subscriptions:
                for policy in self._policies:
                    if policy.pool is not None:
                        await subscriptions.enter_async_context(policy.pool.subscribed(partial(announce, policy.id)))
                yield gateway, endpoint

    @asynccontextmanager
    async def _fetching_from(self, gateway: ActorClient) -> AsyncIterator[EpisodeFetcher]:
        """Yield a fetcher. What an earlier gateway left on the node is fetched first, and what this one has, last."""
        fetcher = EpisodeFetcher(gateway, self._episodes)
        await fetcher.fetch_all()
        try:
            yield fetcher
        finally:
            with suppress(Fault):  # If the gateway is dead, the next one on its node has the episodes.
                await fetcher.fetch_all()

    async def _fail_if_all_stay_lost(self) -> None:
        """Fail if no worker is left and no node comes for them. While any is live, the others can wait for a node."""
        while True:
            await asyncio.sleep(_NODE_CHECK_SECONDS)
            if self._live:
                continue
            try:
                await self._reservation.wait_until_placed()
            except LongreinError:
                if not self._live:
                    raise


class RayAttempt:
    """The controller's side of an `EpisodeAttempt`. If its worker is lost at any stage, its result is that fault."""

    def __init__(self, pool: RayWorkerPool, key: int, settings: EpisodeSettings) -> None:
        self._pool = pool
        self._key = key
        self._settings = settings
        self._worker: _LiveWorker | None = None
        self._fault: Fault | None = None
        self._is_graded = False

    async def prepare(self) -> bool:
        """Choose a worker, and return whether it has got a sandbox ready."""
        self._worker = await self._pool.least_busy()
        self._worker.open_attempts += 1
        try:
            return bool(await self._worker.actor.call("prepare", self._key, self._settings))
        except Fault as fault:
            self._fault = fault
            return False

    async def run(self) -> None:
        """Have the worker run the agent."""
        assert self._worker is not None
        try:
            await self._worker.actor.call("run", self._key)
        except Fault as fault:
            self._fault = fault

    async def grade(self) -> AttemptResult:
        """Return the result, once its episode is in the controller's store."""
        assert self._worker is not None
        if self._fault is None:
            try:
                result: AttemptResult = await self._worker.actor.call("grade", self._key)
                self._is_graded = True
                await self._worker.fetcher.fetch(result.episode_id)
                return result
            except Fault as fault:
                self._fault = fault
        await asyncio.sleep(_LOSS_NOTICE_SECONDS)
        return AttemptResult(episode_id="", outcome=Outcome(fault=str(self._fault), fault_stage=self._fault.stage))

    def close(self) -> None:
        """Give the worker's slot back, and have it abandon the attempt unless that was graded."""
        if self._worker is None:
            return
        self._worker.open_attempts -= 1
        if not self._is_graded:
            self._worker.actor.notify("cancel", self._key)
