"""A station is a sandbox worker and the gateway beside it. An episode is played at one, and then sent home."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from longrein.config.redaction import hide_keys_of
from longrein.engines.clients.base import engine_session
from longrein.engines.pool import EnginePool
from longrein.engines.router import EngineState, Router
from longrein.gateway.episodes import EpisodeRegistry
from longrein.models.files import ModelFiles
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.gateway_server import fail_abandoned, one_policy, running_gateway, sandbox_socket
from longrein.orchestrator.launchers.ray.actors import ServiceActor, actor, answer, in_bundle, placed, started
from longrein.orchestrator.launchers.ray.attempts import AttemptHost
from longrein.orchestrator.local_rollout import local_worker
from longrein.orchestrator.preparation import harness_for, prepare_harness, private_files
from longrein.orchestrator.task_sets import held_out_sets
from longrein.redaction.masking import Secret, hide, known_secrets
from longrein.rollout.attempt import AttemptResult
from longrein.rollout.runner import with_timeout
from longrein.runtime.http import listen
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.supervise import MarkHealthy, RestartPolicy, supervise
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.episodes import EpisodeSettings, Outcome
from longrein.types.errors import Fault, LongreinError

_PARCEL_EPISODES = 32
_UNCLAIMED_SECONDS = 3600
"""An ended episode that no one has asked for by then is sent home all the same."""


class GatewayNode(ServiceActor):
    async def open(self, stack: AsyncExitStack, *arguments: Any) -> tuple[str, str, Any, int]:
        number, files, key, keeps_kv, states, template_arguments = arguments
        run = RunFolder(self.folder / f"gateway-{number}")
        stack.enter_context(run.locked())
        for name, content in files.items():
            (run.path / name).parent.mkdir(exist_ok=True)
            (run.path / name).write_bytes(content)
        session = await stack.enter_async_context(engine_session())
        listener = stack.enter_context(listen("127.0.0.1", 0))
        self._router = Router(session, key, states, supervised=True, keeps_kv=keeps_kv)
        model = ChatModel.load(ModelFiles(run.policy().tokenizer), arguments=template_arguments)
        policies = one_policy(run, model, self._router)
        gateway = await stack.enter_async_context(running_gateway(run, policies, listener))
        await fail_abandoned(gateway.episodes, "Its gateway or its sandbox worker was stopped.")
        self._shard = gateway.episodes.writer
        return (
            gateway.url,
            run.admin_key(),
            await stack.enter_async_context(sandbox_socket(gateway)),
            gateway.context_length,
        )

    async def announce(self, states: list[EngineState]) -> None:
        await self._router.announce(states)

    async def hide(self, secrets: tuple[Secret, ...]) -> None:
        hide(secrets)

    async def pack(self, ids: list[str], seconds: float) -> tuple[list[str], bytes]:
        """Those episodes, and any that ended so long ago."""
        ids = [*dict.fromkeys([*ids, *await self._shard.ended_before(time.time() - seconds)])]
        return ids, await self._shard.pack(ids)

    async def forget(self, ids: list[str]) -> None:
        await self._shard.delete(ids)


class WorkerNode(ServiceActor):
    async def open(self, stack: AsyncExitStack, *arguments: Any) -> tuple[Secret, ...]:
        """Gives the keys that its agents get, of which some only this node knows."""
        table, gateway = arguments
        config = RunConfig.model_validate(self.localised(table))
        hide_keys_of(config)
        # It reads the tasks itself, as a verifier of the user's may not survive being sent.
        training = config.tasks.chosen() if config.tasks else []
        held_out = [with_timeout(task, each.overrides) for each in held_out_sets(config) for task in each.tasks]
        self._tasks = {False: {task.id: task for task in training}, True: {task.id: task for task in held_out}}
        harness = harness_for(config, training + held_out)
        assert harness is not None
        private = private_files(config, training + held_out)
        sandboxes = await prepare_harness(harness, config.sandbox, training + held_out, private)
        worker = await stack.enter_async_context(local_worker(harness, sandboxes, config.rollout, *gateway))
        self._attempts = AttemptHost(worker)
        stack.push_async_callback(self._attempts.close)
        return known_secrets()

    async def prepare(self, key: int, settings: EpisodeSettings) -> bool:
        if (task := self._tasks[settings.evaluation].get(str(settings.task))) is None:
            raise LongreinError(
                f"{self.address} has no task {settings.task!r}. A suite must load the same ones on every node."
            )
        return await self._attempts.prepare(key, task, settings)

    async def run(self, key: int) -> None:
        await self._attempts.run(key)

    async def grade(self, key: int) -> AttemptResult:
        return await self._attempts.grade(key)

    async def cancel(self, key: int) -> None:
        self._attempts.cancel(key)


@dataclass(eq=False)
class _Station:
    name: str
    gateway: Any
    worker: Any = None
    tries: int = 0
    ended: dict[str, None] = field(default_factory=dict)
    """The episodes that wait to be sent home, oldest first."""
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)


class Stations:
    """A player for the controller. If either actor of a station is lost, both start again."""

    def __init__(
        self, config: RunConfig, run: RunFolder, kit: Any, group: Any, fleet: EnginePool, home: EpisodeRegistry
    ) -> None:
        self._config, self._run, self._kit, self._group, self._fleet = config, run, kit, group, fleet
        self._home = home
        self._open: set[_Station] = set()
        self._changed = asyncio.Condition()
        self._keys = itertools.count()

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as stations:
            for number in range(self._group.bundle_count):
                stations.create_task(self._keep(number))
            while True:
                await asyncio.sleep(5)
                if not self._open and self._config.cluster:  # While any is open, one whose node is gone can wait.
                    await self._await_any(self._config.cluster.place_timeout)

    async def _await_any(self, seconds: float) -> None:
        try:
            await placed(self._group, "rollout", seconds)
        except LongreinError:
            if not self._open:
                raise

    async def ready(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._open) == self._group.bundle_count)

    @asynccontextmanager
    async def attempt(self, task: Task, settings: EpisodeSettings) -> AsyncIterator["RayAttempt"]:
        attempt = RayAttempt(self, next(self._keys), settings)
        try:
            yield attempt
        finally:
            attempt.close()

    async def least_busy(self) -> _Station:
        async with self._changed:
            await self._changed.wait_for(lambda: self._open)
        return min(self._open, key=lambda each: each.tries)

    async def _keep(self, number: int) -> None:
        async def hold(mark_healthy: MarkHealthy) -> None:
            async with self._station(number) as station:
                mark_healthy()
                async with self._changed:
                    self._open.add(station)
                    self._changed.notify_all()
                try:
                    await asyncio.Future()
                finally:
                    self._open.remove(station)

        async def warn(cause: LongreinError) -> None:
            log.warning(f"Worker {number} and its gateway start again. {cause}")

        try:
            await supervise(hold, RestartPolicy(), on_restart=warn)
        except LongreinError as cause:  # As a `ProcessLost`, it would send the run back to a checkpoint.
            raise LongreinError(str(cause)) from cause

    @asynccontextmanager
    async def _station(self, number: int) -> AsyncIterator[_Station]:
        run, fleet, options = self._run, self._fleet, in_bundle(self._group, number, share=0.5)
        files = {
            str(path.relative_to(run.path)): path.read_bytes()
            for path in (run.record_file, *run.policy().tokenizer.iterdir())
        }
        async with AsyncExitStack() as stack:
            gateway = await stack.enter_async_context(actor(GatewayNode, self._kit, options | {"num_gpus": 0}))
            station = _Station(f"worker {number} or its gateway", gateway)
            await fleet.wait_for(None)
            keeps_kv = self._config.engine.kv == "keep"
            arguments = (
                number,
                files,
                fleet.key,
                keeps_kv,
                fleet.states,
                self._config.as_table()["chat_template_kwargs"],
            )
            address = await stack.enter_async_context(started(gateway, f"gateway {number}", *arguments))

            async def announce(states: list[EngineState]) -> None:
                with suppress(Fault):  # Its keeper knows.
                    await answer(gateway.announce.remote(states), station.name)

            await stack.enter_async_context(fleet.subscribed(announce))
            await self.collect(station, [], 0)
            stack.push_async_callback(self._collect_last, station)
            station.worker = await stack.enter_async_context(actor(WorkerNode, self._kit, options))
            secrets = await stack.enter_async_context(
                started(station.worker, f"worker {number}", self._config.as_table(), address)
            )
            await answer(gateway.hide.remote(secrets), station.name)
            yield station

    async def collect(self, station: _Station, ids: list[str], seconds: float) -> None:
        """A gateway keeps an episode until it is stored at home. Those that end meanwhile share the next parcel."""
        station.ended |= dict.fromkeys(ids)
        async with station.sending:
            if ids and station.ended.keys().isdisjoint(ids):
                return
            ids = [*ids, *itertools.islice(station.ended, _PARCEL_EPISODES)]
            ids, packed = await answer(station.gateway.pack.remote(ids, seconds), station.name)
            await self._home.import_ended(ids, packed)
            for episode_id in ids:
                station.ended.pop(episode_id, None)
            station.gateway.forget.remote(ids)

    async def _collect_last(self, station: _Station) -> None:
        with suppress(Fault):
            await self.collect(station, [], 0)


class RayAttempt:
    """The controller's side of an `EpisodeAttempt` that a rollout worker carries out."""

    def __init__(self, pool: Stations, key: int, settings: EpisodeSettings) -> None:
        self._pool = pool
        self._key = key
        self._settings = settings
        self._worker: _Station | None = None
        self._fault: Fault | None = None
        self._is_graded = False

    async def prepare(self) -> bool:
        self._worker = await self._pool.least_busy()
        self._worker.tries += 1
        try:
            return bool(await answer(self._worker.worker.prepare.remote(self._key, self._settings), self._worker.name))
        except Fault as fault:
            self._fault = fault
            return False

    async def run(self) -> None:
        assert self._worker is not None
        try:
            await answer(self._worker.worker.run.remote(self._key), self._worker.name)
        except Fault as fault:
            self._fault = fault

    async def grade(self) -> AttemptResult:
        assert self._worker is not None
        if self._fault is None:
            try:
                result: AttemptResult = await answer(self._worker.worker.grade.remote(self._key), self._worker.name)
                self._is_graded = True
                await self._pool.collect(self._worker, [result.episode_id], _UNCLAIMED_SECONDS)
                return result
            except Fault as fault:
                self._fault = fault
        await asyncio.sleep(1)  # So that the worker has been taken out of the pool before the next attempt.
        return AttemptResult(episode_id="", outcome=Outcome(fault=str(self._fault), fault_stage=self._fault.stage))

    def close(self) -> None:
        if self._worker is None:
            return
        self._worker.tries -= 1
        if not self._is_graded:
            self._worker.worker.cancel.remote(self._key)
