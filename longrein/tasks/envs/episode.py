"""Running a text environment's episode, and deciding whose failure it is when it raises or hangs.

It is the rule of `tasks/grading.py`. The control is a fresh copy of the environment, run by a script that takes the
same kind of action in each turn with plain words in place of the model's. If that breaks too, the episode is a fault.
If not, the agent broke it, and gets the lowest score.
"""

import json
import math
import re
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from longrein.tasks.envs.rollout import Completion, EnvRollout, message_in, open_rollout
from longrein.tasks.task import Score, Task
from longrein.types.errors import Fault

Responder = Callable[[dict[str, Any]], Awaitable[Completion | None]]
"""A function that answers a chat request, or returns None if it has no turns or context left."""

_CONTROL_TURNS = 20
"""The turns for which a control goes on, to find what an agent with no skill scores."""
_ERRORS_OF_INPUT = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, NameError, ArithmeticError)
_TEXT = ""
"""The key that stands, among the names of tools, for a reply that calls none."""


@dataclass(kw_only=True)
class _EnvHistory:
    """What earlier episodes of one environment showed to be valid, and the lowest score that any got."""

    actions: dict[str, str] = field(default_factory=dict)
    """The last arguments that each tool took, and under `_TEXT` the last reply."""
    lowest_score: float = 0.0


@dataclass(kw_only=True)
class RolloutTrace:
    """The progress of one rollout: its replies and score so far, and the error that ended it, if any."""

    replies: list[Completion] = field(default_factory=list)
    score: Score = field(default_factory=Score)
    lowest_reward: float = 0.0
    error: BaseException | None = None


_histories = defaultdict[object, _EnvHistory](_EnvHistory)
model_trace = ContextVar[RolloutTrace]("model_trace")
"""The trace that the model's rollout fills in.

An environment that hangs holds its episode's thread, so the caller that times it sets this to see how far it got.
"""


async def run_episode(task: Task, model: Responder) -> Score:
    """Run one episode with the model. Raises `Fault` if the environment would have broken on any reply."""
    history = _history_of(task)
    trace = await _roll_out(task, model, model_trace.get(None))
    if trace.error is None:
        history.actions |= _actions_in(trace.replies)
        history.lowest_score = min(history.lowest_score, trace.score.total)
        return trace.score
    failure = f"The environment of {task.id} failed: {trace.error!r}"
    if not trace.replies:
        raise Fault(failure) from trace.error
    controls = await _run_controls(task, trace, history)
    if controls[-1].error is not None and not _is_about_the_answer([trace, *controls]):
        raise Fault(f"{failure}. It breaks on plain replies too: {controls[-1].error!r}") from trace.error
    second_try = await _roll_out(task, _replaying_responder(trace.replies))
    if second_try.error is None:
        raise Fault(f"{failure}. It took the same replies on a second try.") from trace.error
    return _lowest_score(task, trace, controls[-1], "".join(traceback.format_exception(trace.error)))


async def score_after_hang(task: Task, trace: RolloutTrace) -> Score | None:
    """Score a rollout that ran out of time, or return None if the model is not the cause.

    This runs the environment again, so it may hang too.
    """
    if not trace.replies or trace.error is not None:
        return None
    control = (await _run_controls(task, trace, _history_of(task)))[-1]
    if control.error is not None:
        return None
    return _lowest_score(task, trace, control, "The environment hung on the model's reply.")


def _history_of(task: Task) -> _EnvHistory:
    return _histories[task.source, task.source_name, getattr(task.env, "func", task.env)]


def _lowest_score(task: Task, trace: RolloutTrace, control: RolloutTrace, log: str) -> Score:
    known = _history_of(task).lowest_score
    lowest = min(trace.lowest_reward, known, _penalties(trace.score), _penalties(control.score))
    return Score(lowest, metrics={"broke_verifier": 1.0}, log=log)


async def _roll_out(task: Task, responder: Responder, trace: RolloutTrace | None = None) -> RolloutTrace:
    trace = trace or RolloutTrace()
    try:
        async with open_rollout(task) as rollout:
            trace.lowest_reward = rollout.lowest_reward
            await _take_turns(rollout, responder, trace)
    except Fault:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001  # The environment is the user's.
        trace.error = error
    return trace


async def _take_turns(rollout: EnvRollout, responder: Responder, trace: RolloutTrace) -> None:
    while rollout.request is not None:
        completion = await responder(rollout.request)
        if completion is None:
            await rollout.cut_short()
        else:
            trace.replies.append(completion)
            await rollout.take_reply(completion)
        score = rollout.score()
        if not all(map(math.isfinite, [score.total, *score.metrics.values()])):
            raise ValueError("It gave a reward or a metric that is not a finite number.")
        trace.score = score


async def _run_controls(task: Task, trace: RolloutTrace, history: _EnvHistory) -> list[RolloutTrace]:
    """Run ever plainer scripts in place of the model, up to the first on which the environment does not break."""
    known = _actions_in(trace.replies[:-1]) | history.actions
    if task.solution is not None:
        known[_TEXT] = task.solution.reply
    scripts = [(known, "1")] if known else []
    controls = []
    for actions, word in [*scripts, ({}, "1"), ({}, "")]:
        controls.append(await _roll_out(task, _control_responder(trace.replies, actions, word)))
        if controls[-1].error is None:
            break
    return controls


def _is_about_the_answer(failed: Sequence[RolloutTrace]) -> bool:
    """Return whether each rollout failed on what it said, as with a look-up that knows none of their words."""
    complaints = {re.sub(r"0x[0-9a-f]+", "", repr(trace.error)) for trace in failed}
    return len(complaints) > 1 and all(isinstance(trace.error, _ERRORS_OF_INPUT) for trace in failed)


def _penalties(score: Score) -> float:
    """Sum the negative rewards. The gains are left out, as another agent might not have had them."""
    return sum(reward for reward in (score.reward, *score.turn_rewards.values()) if reward < 0)


def _actions_in(replies: Sequence[Completion]) -> dict[str, str]:
    actions = {}
    for message in map(message_in, replies):
        for call in message.get("tool_calls", ()):
            actions[call["function"]["name"]] = call["function"]["arguments"]
        if not message.get("tool_calls"):
            actions[_TEXT] = message["content"]
    return actions


def _replaying_responder(replies: Sequence[Completion]) -> Responder:
    remaining = iter(replies)

    async def answer(request: dict[str, Any]) -> Completion | None:
        return next(remaining, None)

    return answer


def _control_responder(replies: Sequence[Completion], actions: Mapping[str, str], word: str) -> Responder:
    """Make a script that calls the tools that the model called, so that a tool which is down breaks it too."""
    turns = iter(range(max(len(replies), _CONTROL_TURNS)))

    async def answer(request: dict[str, Any]) -> Completion | None:
        turn = next(turns, None)
        if turn is None:
            return None
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in request.get("tools") or ()}
        models_calls = message_in(replies[turn]).get("tool_calls", ()) if turn < len(replies) else ()
        calls = []
        for call in models_calls:
            name = call["function"]["name"]
            arguments = actions.get(name) or json.dumps(_plain_value(schemas.get(name) or {"type": "object"}, word))
            calls.append(call | {"function": {"name": name, "arguments": arguments}})
        if calls:
            message = {"role": "assistant", "content": None, "tool_calls": calls}
            finish_reason = "tool_calls"
        else:
            message = {"role": "assistant", "content": actions.get(_TEXT, word)}
            finish_reason = "stop"
        return replies[0] | {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}

    return answer


def _plain_value(schema: Mapping[str, Any], word: str) -> Any:
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("type") == "object":
        properties = schema.get("properties", {})
        return {name: _plain_value(properties.get(name, {}), word) for name in schema.get("required", ())}
    plain = {"integer": len(word), "number": len(word), "boolean": bool(word), "array": []}
    return plain.get(str(schema.get("type")), word)
