"""Running one episode: prepare, take a slot, run the agent, give the slot back, grade."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from longrein.core.episodes import EpisodeSettings, Member, Outcome
from longrein.core.errors import Fault
from longrein.gateway.client import EpisodeState, GatewayClient, OpenedEpisode
from longrein.harnesses.harness import AnyHarness
from longrein.rollout.agents import Agent, Ended
from longrein.rollout.config import RolloutConfig
from longrein.rollout.faults import FaultLog
from longrein.sandboxes.sandbox import CommandResult, Sandbox
from longrein.tasks.staging import grade
from longrein.tasks.task import Attempt, Score, Task, TurnRecord
from longrein.tasks.verifiers import as_score


@dataclass(frozen=True)
class Scored:
    member: Member
    reward: float
    metrics: dict[str, float]


class EpisodeRunner:
    def __init__(self, config: RolloutConfig, harness: AnyHarness, agent: Agent, gateway: GatewayClient) -> None:
        self.config = config
        self._started: dict[str, float] = {}
        """When each agent that is running began."""
        self.faults = FaultLog()
        self.slots = asyncio.Semaphore(config.concurrency)
        self._grading = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._agent = agent
        self._gateway = gateway

    @property
    def running(self) -> int:
        return len(self._started)

    async def run(
        self,
        task: Task,
        *,
        temperature: float,
        group: str | None,
        admitted: Callable[[], Awaitable[object]] | None = None,
        on_slot: Callable[[], None] = lambda: None,
    ) -> Scored | None:
        """None if every try ended in a fault. An episode without a group is for evaluation.

        Its sandbox is prepared at once. It then waits for `admitted`, and for a slot.
        """
        limits, side = (self.config.max_tokens, self.config.max_turns), tuple(self._harness.side_calls)
        settings = EpisodeSettings(task.id, group, group is None, temperature, *limits, side, self._harness.side_model)
        for tries in range(1 + self.config.retries):
            await asyncio.sleep(self.faults.pause(tries))
            episode = None
            async with AsyncExitStack() as stack:
                try:
                    sandbox = await stack.enter_async_context(self._agent.prepare(task))
                    if admitted is not None:
                        await admitted()
                    async with self.slots:
                        on_slot()
                        episode = await self._gateway.open(settings)
                        ended, state = await self._play(task, sandbox, episode)
                        await stack.enter_async_context(
                            self._grading
                        )  # With the slot, so that slow grading pushes back.
                    outcome = await self._outcome(task, sandbox, episode, ended, state)
                except Fault as fault:
                    outcome = Outcome(fault=str(fault))
            episode = episode or await self._gateway.open(settings)  # So that the store has every fault.
            if outcome.reward is not None:
                await self._gateway.finish(episode.id, outcome)
                self.faults.note_success()
                return Scored(Member(episode.id), outcome.reward, outcome.metrics)
            if (await self._gateway.close(episode.id)).status != "failed":
                await self._gateway.finish(episode.id, outcome)
            self.faults.note(task.id, str(outcome.fault), min(self._started.values(), default=math.inf))
        return None

    async def _play(self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode) -> tuple[Ended, EpisodeState]:
        async def model_seconds() -> float:
            return (await self._gateway.status(episode.id)).model_seconds or 0

        self._started[episode.id] = time.monotonic()
        try:
            ended = await self._agent.run(task, sandbox, episode, task.timeout or self.config.timeout, model_seconds)
        finally:
            del self._started[episode.id]
        return ended, await self._gateway.close(episode.id)

    async def _outcome(
        self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode, ended: Ended, state: EpisodeState
    ) -> Outcome:
        result, turns = ended.result, [turn for turn in state.turns if not turn.side]
        logs = {"stdout": result.stdout, "stderr": result.stderr, **ended.logs}
        if state.fault is not None:
            return Outcome(fault=state.fault)
        if not turns:
            # The model has said nothing, so nothing that happened is its doing.
            how = f"hit its {result.limit} limit" if result.limit else f"exited with code {result.exit_code}"
            why = state.refusal or _last_output(result)
            return Outcome(fault=f"The harness {how} before any reply from the model. {why}", logs=logs)
        if task.verifier is None:
            score = as_score(ended.returned, "The task has no verifier, and the harness")
        else:
            replies = {turn.number: turn.reply["content"] for turn in turns if turn.delivered}
            read_turn = functools.partial(self._read_turn, episode.id)
            score = await grade(
                Attempt(
                    task, sandbox, result, tuple(replies.values()), tuple(replies), read_turn, self._agent.sandboxes
                )
            )
        _check_places(score, state)
        metrics = {
            "turns": float(len(turns)),
            "hit_limit": float(result.limit is not None or state.refusal is not None),
        }
        return Outcome(
            score.total,
            turn_rewards=dict(score.turn_rewards),
            token_rewards={turn: list(values) for turn, values in score.token_rewards.items()},
            metrics=metrics | dict(score.metrics),
            logs={**logs, "verifier": score.log, **score.artifacts},
        )

    async def _read_turn(self, episode_id: str, number: int) -> TurnRecord:
        return await self._gateway.turn(episode_id, number, TurnRecord)


def _check_places(score: Score, state: EpisodeState) -> None:
    lengths = {turn.number: turn.completion_tokens for turn in state.turns}
    if unknown := (score.turn_rewards.keys() | score.token_rewards.keys()) - lengths.keys():
        raise Fault(
            f"A reward is placed on turn {unknown.pop()!r}, and the episode has {len(lengths)}, counted from 0."
        )
    for turn, values in score.token_rewards.items():
        if len(values) != lengths[turn]:
            raise Fault(f"Turn {turn} has {lengths[turn]} tokens, and the verifier gave {len(values)} token rewards.")


def _last_output(result: CommandResult) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    return f"Its last line: {lines[-1][-500:]}" if lines else "It printed nothing."
