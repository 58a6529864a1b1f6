"""Running one episode: sandbox, harness, verifier."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from longrein.core.episodes import EpisodeSettings, Outcome
from longrein.core.errors import Fault, LongreinError
from longrein.gateway.client import GatewayClient, OpenedEpisode
from longrein.harnesses.harness import Assignment, Harness
from longrein.rollout.config import RolloutConfig
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.sandbox import CommandResult, Sandbox, SandboxError
from longrein.tasks.task import Attempt, Task
from longrein.telemetry.logs import log

FAULTS_IN_A_ROW = 25
"""After this many with no episode scored in between, the cause is not passing, and the run stops."""


@dataclass(frozen=True)
class Scored:
    episode: str
    reward: float
    metrics: dict[str, float]


class EpisodeRunner:
    def __init__(
        self,
        config: RolloutConfig,
        harness: Harness,
        sandboxes: Sandboxes,
        gateway: GatewayClient,
        socket_folder: Path,
        model: str,
    ) -> None:
        self.config = config
        self.running = self._faults = 0
        self.slots = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._sandboxes = sandboxes
        self._gateway = gateway
        self._socket_folder = socket_folder
        self._model = model
        self._recent_faults: list[str] = []

    async def run(self, task: Task, *, temperature: float, group: str | None) -> Scored | None:
        """None if every try ended in a fault. An episode without a group is for evaluation."""
        settings = EpisodeSettings(
            task.id, group, group is None, temperature, self.config.max_tokens, self.config.max_turns
        )
        self.running += 1
        try:
            for _ in range(1 + self.config.retries):
                episode = await self._gateway.open(settings)
                try:
                    outcome = await self._play(task, episode)
                except Fault as fault:
                    await self._fail(task, episode, str(fault))
                    continue
                await self._gateway.finish(episode.id, outcome)
                self._recent_faults.clear()
                assert outcome.reward is not None
                return Scored(episode.id, outcome.reward, outcome.metrics)
            return None
        finally:
            self.running -= 1

    def take_fault_count(self) -> int:
        """How many episodes have failed since the last time it was asked."""
        count, self._faults = self._faults, 0
        return count

    async def _play(self, task: Task, episode: OpenedEpisode) -> Outcome:
        bundles = list(filter(None, [self._harness.bundle()]))
        async with self._sandboxes.open(image=task.image, bundles=bundles, gateway=self._socket_folder) as sandbox:
            result = await self._run_harness(task, episode, sandbox)
            state = await self._gateway.close(episode.id)
            if state.fault is not None:
                raise Fault(state.fault)
            if not state.turns:
                # The model has said nothing, so nothing that happened is its doing.
                how = f"hit its {result.limit} limit" if result.limit else f"exited with code {result.exit_code}"
                raise Fault(f"The harness {how} before any reply from the model. {_last_output(result)}")
            logs = {"stdout": result.stdout, "stderr": result.stderr}
            metrics = {"turns": float(len(state.turns)), "hit_limit": float(result.limit is not None)}
            replies = tuple(turn.reply["content"] for turn in state.turns if turn.delivered)
            try:
                score = await task.verifier.score(Attempt(task, sandbox, result, replies))
            except SandboxError as error:
                return Outcome(0.0, metrics=metrics, logs=logs | {"verifier": str(error)})
            return Outcome(score.reward, metrics=metrics | dict(score.metrics), logs=logs | {"verifier": score.log})

    async def _run_harness(self, task: Task, episode: OpenedEpisode, sandbox: Sandbox) -> CommandResult:
        async def model_seconds() -> float:
            return (await self._gateway.status(episode.id)).model_seconds or 0

        launch = self._harness.launch(
            Assignment(task.prompt, f"{sandbox.gateway_url}/v1", episode.api_key, self._model)
        )
        try:
            await sandbox.write({**task.files, **launch.files})
        except SandboxError as error:
            raise Fault(f"The task's files cannot be put in the sandbox: {error}") from error
        try:
            return await sandbox.run(launch.command, env=launch.env, timeout=self.config.timeout, excused=model_seconds)
        except SandboxError as error:
            return CommandResult(137, "", str(error), "memory")

    async def _fail(self, task: Task, episode: OpenedEpisode, cause: str) -> None:
        if (await self._gateway.close(episode.id)).status != "failed":
            await self._gateway.finish(episode.id, Outcome(fault=cause))
        self._faults += 1
        if cause not in self._recent_faults:
            log.warning("An episode failed, and is not scored", task=task.id, cause=cause)
        self._recent_faults.append(cause)
        if len(self._recent_faults) >= FAULTS_IN_A_ROW:
            raise LongreinError(
                f"{FAULTS_IN_A_ROW} episodes in a row failed. The first cause: {self._recent_faults[0]}"
            )


def _last_output(result: CommandResult) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    return f"Its last line: {lines[-1][-500:]}" if lines else "It printed nothing."
