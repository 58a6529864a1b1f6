"""One session of an OpenEnv server, unchanged, as an `Env`."""

import asyncio
import json
import re
import urllib.request
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from longrein.tasks.envs.env import Observation, Step
from longrein.types.errors import LongreinError

_ANSWER_SECONDS = 600
_FULL = "CAPACITY_REACHED"


def action_schema(url: str) -> dict[str, Any]:
    """Fetch the JSON schema of a server's actions, without the `metadata` that every action has."""
    try:
        with urllib.request.urlopen(f"{url}/schema", timeout=30) as reply:
            schema = dict(json.load(reply)["action"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise LongreinError(f"No OpenEnv server answers at {url} ({error}). Start it, or correct tasks.url.") from error
    schema["properties"] = dict(schema.get("properties", {}))
    schema["properties"].pop("metadata", None)
    return schema


class OpenEnvSession:
    """One WebSocket session with an OpenEnv server.

    If an action is one string, the model's text is that string. Otherwise the model writes the action as JSON.
    """

    def __init__(self, url: str, prompt: str, schema: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._url = url
        self._prompt = prompt
        self._arguments = arguments
        self._stack = AsyncExitStack()
        self._text_field: str | None = None
        match list(schema["properties"].items()):
            case [(name, {"type": "string"})]:
                self._text_field = name
            case _:
                self._prompt += f"\n\nAnswer with one action, as a JSON object of this schema:\n{json.dumps(schema)}"

    async def reset(self) -> Observation:
        """Open a session, waiting while the server is full, and return the opening messages."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            while True:
                session = await self._stack.enter_async_context(aiohttp.ClientSession())
                self._socket = await self._stack.enter_async_context(
                    session.ws_connect(f"{self._url}/ws", max_msg_size=0)
                )
                answer = await self._call("reset", self._arguments)
                if answer["data"].get("code") != _FULL:
                    break
                await self._stack.aclose()
                await asyncio.sleep(0.2)
        opening = [{"role": "system", "content": self._prompt.strip()}] if self._prompt else []
        return [*opening, {"role": "user", "content": self._as_step(answer).observation}]

    async def step(self, text: str) -> Step:
        """Send the action in the text. An invalid action costs a turn, and the model is told why."""
        action = {self._text_field: text} if self._text_field else _first_json_object(text)
        if action is None:
            return Step("That is not a JSON object.", metrics={"invalid_action": 1})
        answer = await self._call("step", action)
        if answer["type"] == "error" and answer["data"].get("code") == "VALIDATION_ERROR":
            return Step(
                f"That action is not valid: {json.dumps(answer['data'].get('errors'))}", metrics={"invalid_action": 1}
            )
        return self._as_step(answer)

    async def close(self) -> None:
        """End the session."""
        await self._stack.aclose()

    async def _call(self, kind: str, data: dict[str, Any]) -> Any:
        with suppress(ConnectionError):  # A full server says so and hangs up, and that is still to be read.
            await self._socket.send_json({"type": kind, "data": data})
        return await self._socket.receive_json(timeout=_ANSWER_SECONDS)

    def _as_step(self, answer: dict[str, Any]) -> Step:
        if answer["type"] == "error":
            # Not a `Fault`, as the action may be the cause.
            raise RuntimeError(f"The OpenEnv server at {self._url} failed: {json.dumps(answer['data'])[:500]}")
        observation = {name: value for name, value in answer["data"]["observation"].items() if name != "metadata"}
        match list(observation.values()):
            case [str(text)]:
                pass
            case _:
                text = json.dumps(observation, ensure_ascii=False)
        return Step(text, reward=float(answer["data"].get("reward") or 0), done=bool(answer["data"].get("done")))


def _first_json_object(text: str) -> dict[str, Any] | None:
    for brace in list(re.finditer("{", text))[:100]:
        with suppress(ValueError, RecursionError):
            return dict(json.JSONDecoder().raw_decode(text, brace.start())[0])
    return None
