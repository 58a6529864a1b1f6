"""Running one episode: agent, verifier, outcome."""

import asyncio
from dataclasses import dataclass

from longrein.core.episodes import EpisodeSettings, Member, Outcome
from longrein.core.errors import Fault, LongreinError
from longrein.gateway.client import GatewayClient, OpenedEpisode
from longrein.harnesses.harness import AnyHarness
from longrein.rollout.agents import Agent
from longrein.rollout.config import RolloutConfig
from longrein.sandboxes.sandbox import CommandResult, SandboxError
from longrein.tasks.task import Attempt, Task
from longrein.tasks.verifiers import as_score
from longrein.telemetry.logs import log

FAULTS_IN_A_ROW = 25
"""After this many with no episode scored in between, the cause is not passing, and the run stops."""


@dataclass(frozen=True)
class Scored:
    member: Member
    reward: float
    metrics: dict[str, float]


class EpisodeRunner:
    def __init__(self, config: RolloutConfig, harness: AnyHarness, agent: Agent, gateway: GatewayClient) -> None:
        self.config = config
        self.running = self._faults = 0
        self.slots = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._agent = agent
        self._gateway = gateway
        self._recent_faults: list[str] = []

    async def run(self, task: Task, *, temperature: float, group: str | None) -> Scored | None:
        """None if every try ended in a fault. An episode without a group is for evaluation."""
        limits, side = (self.config.max_tokens, self.config.max_turns), tuple(self._harness.side_calls)
        settings = EpisodeSettings(task.id, group, group is None, temperature, *limits, side, self._harness.side_model)
        self.running += 1
        try:
            for _ in range(1 + self.config.retries):
                episode = await self._gateway.open(settings)
                try:
                    outcome = await self._play(task, episode)
                except Fault as fault:
                    outcome = Outcome(fault=str(fault))
                if outcome.reward is None:
                    await self._fail(task, episode, outcome)
                    continue
                await self._gateway.finish(episode.id, outcome)
                self._recent_faults.clear()
                return Scored(Member(episode.id), outcome.reward, outcome.metrics)
            return None
        finally:
            self.running -= 1

    def take_fault_count(self) -> int:
        """How many episodes have failed since the last time it was asked."""
        count, self._faults = self._faults, 0
        return count

    async def _play(self, task: Task, episode: OpenedEpisode) -> Outcome:
        async def model_seconds() -> float:
            return (await self._gateway.status(episode.id)).model_seconds or 0

        async with self._agent.run(task, episode, self.config.timeout, model_seconds) as ended:
            result, state = ended.result, await self._gateway.close(episode.id)
            logs = {"stdout": result.stdout, "stderr": result.stderr, **ended.logs}
            turns = [turn for turn in state.turns if not turn.side]
            if state.fault is not None:
                return Outcome(fault=state.fault)
            if not turns:
                # The model has said nothing, so nothing that happened is its doing.
                how = f"hit its {result.limit} limit" if result.limit else f"exited with code {result.exit_code}"
                cause = f"The harness {how} before any reply from the model. {_last_output(result)}"
                return Outcome(fault=cause, logs=logs)
            metrics = {"turns": float(len(turns)), "hit_limit": float(result.limit is not None)}
            replies = tuple(turn.reply["content"] for turn in turns if turn.delivered)
            try:
                if task.verifier is None:
                    score = as_score(ended.returned, "The task has no verifier, and the harness")
                else:
                    score = await task.verifier.score(Attempt(task, ended.sandbox, result, replies))
            except SandboxError as error:
                return Outcome(0.0, metrics=metrics, logs=logs | {"verifier": str(error)})
            return Outcome(score.reward, metrics=metrics | dict(score.metrics), logs=logs | {"verifier": score.log})

    async def _fail(self, task: Task, episode: OpenedEpisode, outcome: Outcome) -> None:
        if (await self._gateway.close(episode.id)).status != "failed":
            await self._gateway.finish(episode.id, outcome)
        cause = str(outcome.fault)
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
