"""Running a text environment's episode, and deciding whose failure it is when it raises or hangs.

It is the rule of `tasks/grading.py`. The control is a fresh copy of the environment, played by a script that makes the
same kind of move in each turn with plain words in place of the model's. If that breaks too, the episode is a fault. If
not, the agent broke it, and gets the lowest score.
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

from longrein.tasks.envs.game import Completion, Game, message_in, started
from longrein.tasks.task import Score, Task
from longrein.types.errors import Fault

Player = Callable[[dict[str, Any]], Awaitable[Completion | None]]
"""Answers a chat request, or gives None if it has no turns or context left."""

_CONTROL_TURNS = 20
"""How long a control plays on, to find what a game of no skill scores."""
_ERRORS_OF_INPUT = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, NameError, ArithmeticError)
_TEXT = ""
"""Among the names of tools, it stands for a reply that calls none."""


@dataclass
class _Precedents:
    """What earlier episodes of one environment showed."""

    moves: dict[str, str] = field(default_factory=dict)
    """By tool, the last arguments that it took. Under `_TEXT`, the last reply."""
    lowest_score: float = 0.0


@dataclass
class Play:
    replies: list[Completion] = field(default_factory=list)
    score: Score = field(default_factory=Score)
    lowest_reward: float = 0.0
    error: BaseException | None = None


_precedents = defaultdict[object, _Precedents](_Precedents)
models_play = ContextVar[Play]("models_play")
"""An environment that hangs holds its episode's thread. Whoever times it sets this, to see how far it got."""


async def run_episode(task: Task, model: Player) -> Score:
    """Raises `Fault` if the environment would have broken whatever the model said."""
    precedents = _precedents_of(task)
    play = await _play(task, model, models_play.get(None))
    if play.error is None:
        precedents.moves |= _moves_in(play.replies)
        precedents.lowest_score = min(precedents.lowest_score, play.score.total)
        return play.score
    failure = f"The environment of {task.id} failed: {play.error!r}"
    if not play.replies:
        raise Fault(failure) from play.error
    controls = await _play_controls(task, play, precedents)
    if controls[-1].error is not None and not _is_about_the_answer([play, *controls]):
        raise Fault(f"{failure}. It breaks on plain replies too: {controls[-1].error!r}") from play.error
    if (await _play(task, _repeating(play.replies))).error is None:
        raise Fault(f"{failure}. It took the same replies on a second try.") from play.error
    return _lowest_score(task, play, controls[-1], "".join(traceback.format_exception(play.error)))


async def score_after_hang(task: Task, play: Play) -> Score | None:
    """For a play that outlasted its time. None if the model's replies are not the cause. This may hang too."""
    if not play.replies or play.error is not None:
        return None
    control = (await _play_controls(task, play, _precedents_of(task)))[-1]
    if control.error is not None:
        return None
    return _lowest_score(task, play, control, "The environment hung on the model's reply.")


def _precedents_of(task: Task) -> _Precedents:
    return _precedents[task.source, task.source_name, getattr(task.env, "func", task.env)]


def _lowest_score(task: Task, play: Play, control: Play, log: str) -> Score:
    known = _precedents_of(task).lowest_score
    lowest = min(play.lowest_reward, known, _penalties(play.score), _penalties(control.score))
    return Score(lowest, metrics={"broke_verifier": 1.0}, log=log)


async def _play(task: Task, player: Player, play: Play | None = None) -> Play:
    play = play or Play()
    try:
        async with started(task) as game:
            play.lowest_reward = game.lowest_reward
            await _take_turns(game, player, play)
    except Fault:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001  # The environment is the user's.
        play.error = error
    return play


async def _take_turns(game: Game, player: Player, play: Play) -> None:
    while game.request is not None:
        if (completion := await player(game.request)) is None:
            await game.cut_short()
        else:
            play.replies.append(completion)
            await game.hear(completion)
        score = game.score()
        if not all(map(math.isfinite, [score.total, *score.metrics.values()])):
            raise ValueError("It gave a reward or a metric that is not a finite number.")
        play.score = score


async def _play_controls(task: Task, play: Play, precedents: _Precedents) -> list[Play]:
    """Stops at the first one that does not break."""
    known = _moves_in(play.replies[:-1]) | precedents.moves
    if task.solution is not None:
        known[_TEXT] = task.solution.reply
    scripts = [(known, "1")] if known else []
    controls = []
    for moves, word in [*scripts, ({}, "1"), ({}, "")]:
        controls.append(await _play(task, _standing_in(play.replies, moves, word)))
        if controls[-1].error is None:
            break
    return controls


def _is_about_the_answer(failed: Sequence[Play]) -> bool:
    """Whether each was refused for what it said, as by a look-up that knows none of their words."""
    complaints = {re.sub(r"0x[0-9a-f]+", "", repr(play.error)) for play in failed}
    return len(complaints) > 1 and all(isinstance(play.error, _ERRORS_OF_INPUT) for play in failed)


def _penalties(score: Score) -> float:
    """Without its gains, which another agent might not have had."""
    return sum(reward for reward in (score.reward, *score.turn_rewards.values()) if reward < 0)


def _moves_in(replies: Sequence[Completion]) -> dict[str, str]:
    moves = {}
    for message in map(message_in, replies):
        for call in message.get("tool_calls", ()):
            moves[call["function"]["name"]] = call["function"]["arguments"]
        if not message.get("tool_calls"):
            moves[_TEXT] = message["content"]
    return moves


def _repeating(replies: Sequence[Completion]) -> Player:
    remaining = iter(replies)

    async def answer(request: dict[str, Any]) -> Completion | None:
        return next(remaining, None)

    return answer


def _standing_in(replies: Sequence[Completion], moves: Mapping[str, str], word: str) -> Player:
    """It calls the tools that the model called, so that a tool which is down breaks the control too."""
    turns = iter(range(max(len(replies), _CONTROL_TURNS)))

    async def answer(request: dict[str, Any]) -> Completion | None:
        if (turn := next(turns, None)) is None:
            return None
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in request.get("tools") or ()}
        models_calls = message_in(replies[turn]).get("tool_calls", ()) if turn < len(replies) else ()
        calls = []
        for call in models_calls:
            name = call["function"]["name"]
            arguments = moves.get(name) or json.dumps(_plain_value(schemas.get(name) or {"type": "object"}, word))
            calls.append(call | {"function": {"name": name, "arguments": arguments}})
        message = {"content": None, "tool_calls": calls} if calls else {"content": moves.get(_TEXT, word)}
        reason = "tool_calls" if calls else "stop"
        return replies[0] | {
            "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}]
        }

    return answer


def _plain_value(schema: Mapping[str, Any], word: str) -> Any:
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("type") == "object":
        properties = schema.get("properties", {})
        return {name: _plain_value(properties.get(name, {}), word) for name in schema.get("required", ())}
    plain = {"integer": len(word), "number": len(word), "boolean": bool(word), "array": []}
    return plain.get(str(schema.get("type")), word)
