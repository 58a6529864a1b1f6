"""One rollout of a text environment, as chat requests and the replies of a model or of a script."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import pydantic

from longrein.tasks.envs.env import EnvTool, Observation, Step, call_and_await, tools_of
from longrein.tasks.task import Score, Task
from longrein.telemetry.logs import warn_once

Completion = dict[str, Any]
"""The body of a chat completion."""


class EnvRollout(ABC):
    """An environment as a source of chat requests, whichever package it was written for.

    After `start`, the caller answers `request` through `take_reply` until it is None, and then reads `score`.
    """

    request: dict[str, Any] | None = None
    """The body of the next chat request, without its model. It is None once the rollout is over."""
    lowest_reward = 0.0
    """The lowest reward that the environment says that it can give."""

    @abstractmethod
    async def start(self) -> None:
        """Reset the environment, and set the first request."""

    @abstractmethod
    async def take_reply(self, completion: Completion) -> None:
        """Give the environment the answer to `request`, and set the next one."""

    @abstractmethod
    async def cut_short(self) -> None:
        """End the rollout where it stands, as the model has no turns or context left."""

    @abstractmethod
    def score(self) -> Score:
        """Return the score so far."""

    @abstractmethod
    async def close(self) -> None:
        """Release what the environment holds."""


@asynccontextmanager
async def open_rollout(task: Task) -> AsyncIterator[EnvRollout]:
    """Make a task's environment and start it, and close it after the block."""
    assert task.env is not None
    env = await call_and_await(task.env)
    rollout = env if isinstance(env, EnvRollout) else TextEnvRollout(env)
    try:
        await rollout.start()
        yield rollout
    finally:
        try:
            await rollout.close()
        except Exception as error:  # noqa: BLE001  # The rewards are in, and must not be lost to this.
            warn_once(f"An environment raised {type(error).__name__} as it was closed.")


def message_in(completion: Completion) -> dict[str, Any]:
    """Return the assistant's message of a chat completion."""
    return dict(completion["choices"][0]["message"])


class TextEnvRollout(EnvRollout):
    """The rollout of an `Env`. Its tools get the tool calls, and its `step` gets every other reply."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._tools: dict[str, EnvTool] = {}
        self._messages: list[dict[str, Any]] = []
        self._rewards: list[float] = []
        self._metrics: dict[str, float] = {}
        self.lowest_reward = getattr(env, "reward_range", (0.0, 1.0))[0]

    async def start(self) -> None:
        """Reset the environment, and offer its tools in the first request."""
        self._tools = tools_of(self._env)
        self._messages += _as_messages(await call_and_await(self._env.reset))
        tools = [tool.as_chat() for tool in self._tools.values()]
        self.request = {"messages": self._messages, "tools": tools or None}

    async def take_reply(self, completion: Completion) -> None:
        """Run the reply's tool calls, or else step the environment with its text."""
        reply = message_in(completion)
        self._messages.append(reply)
        self._rewards.append(0.0)
        if reply.get("tool_calls"):
            await self._take_tool_calls(reply["tool_calls"])
        else:
            await self._take_text(reply["content"])

    async def _take_text(self, text: str) -> None:
        step = Step(done=True)
        if hasattr(self._env, "step"):
            step = await call_and_await(self._env.step, text)
        self._messages += _as_messages(step.observation)
        self._record_step(step)

    async def _take_tool_calls(self, calls: list[dict[str, Any]]) -> None:
        for call in calls:
            step = await self._call_tool(**call["function"])
            self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": step.observation})
            self._record_step(step)
            if step.done:
                break

    async def cut_short(self) -> None:
        """End the rollout with the rewards that it has."""
        self.request = None

    def score(self) -> Score:
        """Return the metrics so far, with each turn's reward placed on that turn."""
        return Score(metrics=dict(self._metrics), turn_rewards=dict(enumerate(self._rewards)))

    async def close(self) -> None:
        """Close the environment, if it has a `close`."""
        if hasattr(self._env, "close"):
            await call_and_await(self._env.close)

    def _record_step(self, step: Step) -> None:
        self._rewards[-1] += step.reward
        self._metrics |= step.metrics
        if step.done:
            self.request = None

    async def _call_tool(self, name: str, arguments: str) -> Step:
        """Call a tool. If the model got the name or the arguments wrong, the observation tells it so."""
        if name not in self._tools:
            return Step(f"There is no tool {name!r}. The tools are {', '.join(self._tools)}.")
        try:
            checked = self._tools[name].arguments.model_validate_json(arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            return Step("; ".join(problems))
        result = await call_and_await(self._tools[name].method, **dict(checked))
        if isinstance(result, Step):
            return result
        return Step(result if isinstance(result, str) else json.dumps(result, default=str))


def _as_messages(observation: Observation) -> list[dict[str, Any]]:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else list(observation)
