"""The built-in agent, for text environments and for questions. It calls the gateway as any other agent does."""

import functools
from typing import Any

import aiohttp

from longrein.tasks.envs.episode import run_episode
from longrein.tasks.envs.rollout import Completion
from longrein.tasks.task import Score, Task
from longrein.types.errors import Fault
from longrein.types.messages import without_annotations
from longrein.types.turns import DEFAULT_POLICY

_EPISODE_LIMITS = ("context_length_exceeded", "turn_limit")


async def run_env_episode(task: Task, base_url: str) -> Score:
    """Play a task's text environment. A task with none is asked once, and its verifier grades the reply."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        complete = functools.partial(_complete, session, f"{base_url}/chat/completions")
        if task.env is not None:
            return await run_episode(task, complete)
        await complete({"messages": task.chat()})
        return Score()


async def _complete(session: aiohttp.ClientSession, url: str, request: dict[str, Any]) -> Completion | None:
    """Ask the gateway for a chat completion. Returns None if the episode has no turns or context left."""
    messages = list(map(without_annotations, request["messages"]))
    try:
        async with session.post(url, json=request | {"model": DEFAULT_POLICY, "messages": messages}) as response:
            completion: Completion = await response.json()
    except aiohttp.ClientError as error:
        raise Fault(f"The built-in agent cannot reach the gateway: {error}") from error
    refusal = completion.get("error")
    if not refusal:
        return completion
    if refusal["code"] in _EPISODE_LIMITS:
        return None
    raise Fault(refusal["message"])
