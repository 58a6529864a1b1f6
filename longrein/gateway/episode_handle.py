"""An episode on a running gateway, for a program that drives its own agent."""

import asyncio
import json
import os
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from longrein.gateway.client import call_gateway
from longrein.runtime.client_environment import client_environment
from longrein.runtime.extras import require
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE, RunFolder
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import tinker

GATEWAY_VARIABLE = "LONGREIN_GATEWAY"


class Episode:
    """One episode on a running gateway.

    It opens on entering `with` or `async with`. On leaving, it is scored with `reward` if that has been set. Otherwise
    it closes, and `finish` can give the reward later.
    """

    id: str
    api_key: str
    base_url: str

    def __init__(self, gateway: str | None = None, *, admin_key: str | None = None, **settings: Any) -> None:
        """Find the gateway. `settings` are those of `POST /episodes`, such as `task` and `group`."""
        self.reward: float | None = None
        self.policy_rewards: dict[str, float] = {}
        """The rewards that some policies get in place of `reward`. They are sent with it."""
        self.metrics: dict[str, float] = {}
        self.gateway, self._admin_key = _find_gateway(gateway, admin_key)
        self._settings = settings

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that point OpenAI's, Anthropic's and Google's clients at this episode."""
        return client_environment(self.base_url, self.api_key)

    def close(self) -> int:
        """Revoke the key, and return how many model calls were made with it."""
        return len(self._post(f"/episodes/{self.id}/close", {})["turns"])

    def finish(self, reward: float, metrics: Mapping[str, float] | None = None) -> None:
        """Give the reward now, inside the block or at any time after it."""
        outcome = {"reward": float(reward), "metrics": self.metrics | dict(metrics or {})}
        if self.policy_rewards:
            outcome["policy_rewards"] = {name: float(value) for name, value in self.policy_rewards.items()}
        self._post(f"/episodes/{self.id}/finish", outcome)
        self.reward = None

    def reward_completion(self, completion_id: str, reward: float, choice: int = 0) -> None:
        """Score one reply, by the id that it came with."""
        route = f"/completions/{urllib.parse.quote(completion_id, safe='')}/reward"
        self._post(route, {"reward": float(reward), "choice": choice})

    def datums(self, advantage: float, model: str | None = None) -> list["tinker.Datum"]:
        """Return its sequences for Tinker's RL losses. If it called several models, name the one to train."""
        require("tinker", "tinker", "Episode.datums")
        from longrein.gateway.datums import datums_of

        episode = call_gateway(self.gateway, self._admin_key, "GET", f"/episodes/{self.id}")
        return datums_of(episode, float(advantage), model)

    def __enter__(self) -> Self:
        opened = self._post("/episodes", self._settings)
        self.id = opened["id"]
        self.api_key = opened["api_key"]
        self.base_url = f"{self.gateway}/v1"
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self.reward is None:
                self.close()
            else:
                self.finish(self.reward)
        except LongreinError:
            if error is None:  # Otherwise that one is the cause, and this one would hide it.
                raise

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await asyncio.to_thread(self.__exit__, kind, error, trace)

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return call_gateway(self.gateway, self._admin_key, "POST", route, json.dumps(body))


def _find_gateway(url: str | None, admin_key: str | None) -> tuple[str, str]:
    """Find a gateway's URL and key. What is not given comes from the environment, or from a run under ./runs."""
    serving = _serving_runs()
    url = url or os.environ.get(GATEWAY_VARIABLE)
    if not url:
        if len(serving) > 1:
            raise LongreinError(f"Several gateways are running. Name one of {', '.join(serving)}.")
        url = next(iter(serving), "http://127.0.0.1:8000")
    url = url.rstrip("/").removesuffix("/v1")
    if "://" not in url:
        url = f"http://{url}"
    admin_key = admin_key or os.environ.get(ADMIN_KEY_VARIABLE)
    if admin_key:
        return url, admin_key
    tinker_key = os.environ.get("TINKER_API_KEY")
    if tinker_key and url == os.environ.get("TINKER_BASE_URL", "").rstrip("/"):
        return url, tinker_key.removeprefix("tml-")  # `longrein tinker` has one key for its API and its gateway.
    run = serving.get(url.replace("//localhost:", "//127.0.0.1:"))
    if run is not None:
        return url, run.admin_key()
    raise LongreinError(
        f"No run under ./runs is serving at {url}. Start `longrein serve` here, or set {ADMIN_KEY_VARIABLE} to the "
        "gateway's admin key, which is in its run folder's admin.key."
    )


def _serving_runs() -> dict[str, RunFolder]:
    """Find the runs under ./runs that are serving, by their gateways' URLs."""
    serving = {}
    for path in sorted(Path("runs").glob("*")):
        run = RunFolder(path)
        if url := run.gateway_url():
            serving[url] = run
    return serving
