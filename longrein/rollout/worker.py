"""One try at an episode, on this machine: prepare, take a slot, run the agent, give the slot back, grade."""

import asyncio
import dataclasses
import functools
from collections import deque
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from longrein.gateway.client import EpisodeState, GatewayClient, OpenedEpisode
from longrein.redaction.masking import masked, masked_record
from longrein.rollout.agents import Agent, Ended
from longrein.rollout.config import RolloutConfig
from longrein.rollout.runner import MODEL_SECONDS, Slot
from longrein.sandboxes.sandbox import CommandResult, Sandbox
from longrein.tasks.grading import Grader, Verdict
from longrein.tasks.scores import as_score
from longrein.tasks.task import Attempt, Score, Task, TurnRecord
from longrein.tasks.transcript import OUTPUT_LOG, STEPS_LOG
from longrein.telemetry.spans import recording, span
from longrein.types.episodes import EpisodeSettings, EpisodeStage, Outcome
from longrein.types.errors import Fault
from longrein.types.spans import Span

_MOST_SPANS = 10_000
_SILENCE_SECONDS = 5
"""A harness that leaves a call sooner than this after its last token may have disliked what the model said."""
_STAGES: dict[str, EpisodeStage] = {"sandbox": "sandbox", "agent": "harness", "grading": "verifier"}
"""By the span that a fault ends."""


class LocalEpisodeWorker:
    def __init__(
        self, config: RolloutConfig, agent: Agent, gateway: GatewayClient, env_agent: Agent | None = None
    ) -> None:
        """`env_agent` plays the text environments of a mix, whose other tasks go to `agent`."""
        self._timeout = config.timeout
        self._grading = asyncio.Semaphore(config.concurrency)
        self._grader = Grader()
        self._agent = agent
        self._env_agent = env_agent or agent
        self._gateway = gateway

    async def play(self, task: Task, settings: EpisodeSettings, slot: Slot) -> tuple[str, Outcome]:
        spans = deque[Span](maxlen=_MOST_SPANS)
        with recording(lambda ended, _: spans.append(ended), "worker"):
            episode, outcome = await self._try(task, settings, slot)
        if outcome.fault is not None and outcome.fault_stage is None:
            failed = next((each.name for each in tuple(spans) if each.error and not each.parent), "")
            in_sandbox = failed == "agent" and self._agent_for(task).sandboxes is not None
            outcome = replace(outcome, fault_stage="sandbox" if in_sandbox else _STAGES.get(failed, "other"))
        episode = episode or await self._gateway.open(settings)  # So that the store has every fault.
        outcome = masked_record(replace(outcome, spans=tuple(spans)))
        if outcome.reward is not None or (await self._gateway.close(episode.id)).status != "failed":
            await self._gateway.finish(episode.id, outcome)
        return episode.id, outcome

    def _agent_for(self, task: Task) -> Agent:
        return self._agent if task.env is None else self._env_agent

    async def _try(self, task: Task, settings: EpisodeSettings, slot: Slot) -> tuple[OpenedEpisode | None, Outcome]:
        episode = None
        logs: dict[str, str] = {}
        async with AsyncExitStack() as stack:
            try:
                with span("sandbox"):
                    sandbox = await stack.enter_async_context(self._agent_for(task).prepare(task))
                async with AsyncExitStack() as seated:
                    with span("queue"):
                        await seated.enter_async_context(slot)
                    episode = await self._gateway.open(settings)
                    ended, state = await self._run_agent(task, sandbox, episode)
                    with span("grading"):
                        await stack.enter_async_context(self._grading)  # With the slot, so slow grading pushes back.
                        await seated.aclose()
                        outcome = await self._outcome(task, sandbox, episode, ended, state, logs)
            except Fault as fault:
                outcome = Outcome(fault=str(fault), logs=logs)
            except asyncio.CancelledError:
                if episode is not None:
                    with suppress(Fault):
                        await self._gateway.finish(episode.id, Outcome(fault="The run had no more use for it."))
                raise
            with span("cleanup"):
                await stack.aclose()
        return episode, outcome

    async def _run_agent(
        self, task: Task, sandbox: Sandbox | None, episode: OpenedEpisode
    ) -> tuple[Ended, EpisodeState]:
        async def model_seconds() -> float:
            return (await self._gateway.status(episode.id)).model_seconds or 0

        with span("agent") as attributes:
            timeout = task.timeout or self._timeout
            ended = await self._agent_for(task).run(task, sandbox, episode, timeout, model_seconds)
            state = await self._gateway.close(episode.id)
            attributes |= {MODEL_SECONDS: state.model_seconds or 0.0, "process.exit.code": ended.result.exit_code}
        return ended, state

    async def _outcome(
        self,
        task: Task,
        sandbox: Sandbox | None,
        episode: OpenedEpisode,
        ended: Ended,
        state: EpisodeState,
        logs: dict[str, str],
    ) -> Outcome:
        """Fills in `logs` as it goes, so that the caller still has them if grading ends in a fault."""
        result, turns = ended.result, [turn for turn in state.turns if not turn.side]
        logs |= {"stdout": result.stdout, "stderr": result.stderr, **ended.logs}
        if state.fault is not None:
            return Outcome(fault=state.fault, fault_stage="model")
        if state.unknown_model_error and (not turns or (result.exit_code and not result.limit)):  # The config's doing.
            return Outcome(
                fault=f"The harness ended on an error. {state.unknown_model_error}", logs=logs, fault_stage="harness"
            )
        needed = result.exit_code or not state.other_call_answered  # A harness may print its time-out, and exit with 0.
        if needed and not result.limit and (silence := state.unanswered_seconds or 0) >= _SILENCE_SECONDS:
            cause = f"The harness gave up after {silence:.0f} s of waiting for the model. Raise its own time-out, or"
            return Outcome(fault=f"{cause} lower rollout.concurrency.", logs=logs, fault_stage="model")
        if not turns:
            # The model has said nothing, so nothing that happened is its doing.
            how = f"hit its {result.limit} limit" if result.limit else f"exited with code {result.exit_code}"
            why = state.refusal or _last_output(result)
            cause = f"The harness {how} before any reply from the model. {why}"
            return Outcome(fault=cause, logs=logs, fault_stage="harness")
        if task.verifier is None:
            giver = "harness" if task.env is None else "environment"
            logs[STEPS_LOG] = f"The task has no verifier, so its {giver} gives the reward."
            verdict = _own_verdict(task, ended)
        else:
            replies = {turn.number: turn.reply["content"] for turn in turns if turn.delivered}
            read_turn = functools.partial(self._read_turn, episode.id)
            said, policies = (tuple(replies.values()), tuple(replies)), tuple(t.policy for t in turns if t.delivered)
            attempt = Attempt(task, sandbox, result, *said, read_turn, self._agent_for(task).sandboxes, policies)
            try:
                verdict = await self._grader.grade(attempt)
            finally:
                logs |= attempt.transcript.as_logs()
        score = verdict.score
        _check_places(score, state)
        metrics = {
            "turns": float(len(turns)),
            "hit_limit": float(result.limit is not None or state.refusal is not None),
            "broke_verifier": float(verdict.broke_verifier),
        }
        return Outcome(
            score.total,
            turn_rewards=dict(score.turn_rewards),
            token_rewards={turn: list(values) for turn, values in score.token_rewards.items()},
            metrics=metrics | {f"verifier/{name}": value for name, value in score.metrics.items()},
            logs={**logs, OUTPUT_LOG: score.log, **score.artifacts},
            policy_rewards={
                name: own + score.placed_on([turn.number for turn in state.turns if turn.policy == name])
                for name, own in score.policy_rewards.items()
            },
        )

    async def _read_turn(self, episode_id: str, number: int) -> TurnRecord:
        return await self._gateway.turn(episode_id, number, TurnRecord)


def _own_verdict(task: Task, ended: Ended) -> Verdict:
    """What the harness returned, for a task with no verifier. The built-in agent says if its environment broke."""
    score = as_score(ended.returned, "The task has no verifier, and the harness")
    metrics = dict(score.metrics)
    broke_verifier = task.env is not None and bool(metrics.pop("broke_verifier", False))
    return Verdict(dataclasses.replace(score, metrics=metrics), broke_verifier)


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
    return f"Its last line: {masked(lines[-1])[-500:]}" if lines else "It printed nothing."
