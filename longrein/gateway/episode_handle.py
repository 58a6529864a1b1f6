"""An episode on a running gateway, for a program that drives its own agent."""

import asyncio
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from longrein.runtime.client_environment import client_environment
from longrein.runtime.extras import require
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE, RunFolder
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    import tinker

GATEWAY_VARIABLE = "LONGREIN_GATEWAY"
_TIMEOUT_SECONDS = 120


class Episode:
    """Opens on entering `with` or `async with`. On leaving, it takes `reward`, or stays ready for one to come later."""

    id: str
    api_key: str
    base_url: str

    def __init__(self, gateway: str | None = None, *, admin_key: str | None = None, **settings: Any) -> None:
        """`settings` are those of `POST /episodes`, such as `task` and `group`."""
        self.reward: float | None = None
        self.policy_rewards: dict[str, float] = {}
        """For these policies, in place of the reward, with which they are sent."""
        self.metrics: dict[str, float] = {}
        self.gateway, self._admin_key = _find_gateway(gateway, admin_key)
        self._settings = settings

    @property
    def env(self) -> dict[str, str]:
        """What points OpenAI's, Anthropic's and Google's clients at this episode."""
        return client_environment(self.base_url, self.api_key)

    def close(self) -> int:
        """Revokes the key, and says how many model calls were made with it."""
        return len(self._call(f"/episodes/{self.id}/close", {})["turns"])

    def finish(self, reward: float, metrics: Mapping[str, float] | None = None) -> None:
        """Gives the reward now, inside the block or at any time after it."""
        outcome = {"reward": float(reward), "metrics": self.metrics | dict(metrics or {})}
        if self.policy_rewards:
            outcome["policy_rewards"] = {name: float(own) for name, own in self.policy_rewards.items()}
        self._call(f"/episodes/{self.id}/finish", outcome)
        self.reward = None

    def reward_completion(self, completion_id: str, reward: float, choice: int = 0) -> None:
        """Scores one reply, by the id that it came with."""
        route = f"/completions/{urllib.parse.quote(completion_id, safe='')}/reward"
        self._call(route, {"reward": float(reward), "choice": choice})

    def datums(self, advantage: float, model: str | None = None) -> list["tinker.Datum"]:
        """Its sequences, for Tinker's reinforcement losses. If it called several models, name the one to train."""
        require("tinker", "tinker", "Episode.datums")
        from longrein.gateway.datums import datums_of

        return datums_of(self._call(f"/episodes/{self.id}", None), float(advantage), model)

    def __enter__(self) -> Self:
        opened = self._call("/episodes", self._settings)
        self.id, self.api_key, self.base_url = opened["id"], opened["api_key"], f"{self.gateway}/v1"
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

    def _call(self, route: str, body: dict[str, Any] | None) -> Any:
        """With no body, it is a GET."""
        headers = {"authorization": f"Bearer {self._admin_key}", "content-type": "application/json"}
        request = urllib.request.Request(
            self.gateway + route, None if body is None else json.dumps(body).encode(), headers
        )
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise LongreinError(_refusal(error, self.gateway)) from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise LongreinError(f"No gateway answers at {self.gateway} ({reason}). Start `longrein serve`.") from error


def _refusal(error: urllib.error.HTTPError, gateway: str) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{gateway} answered with {error.code}, and is not a Longrein gateway."


def _find_gateway(url: str | None, admin_key: str | None) -> tuple[str, str]:
    """What is not given comes from the environment, or else from the run under ./runs that is serving."""
    serving = {
        found: run for path in sorted(Path("runs").glob("*")) if (found := (run := RunFolder(path)).gateway_url())
    }
    url = url or os.environ.get(GATEWAY_VARIABLE)
    if not url and len(serving) > 1:
        raise LongreinError(f"Several gateways are running. Name one of {', '.join(serving)}.")
    url = (url or next(iter(serving), "http://127.0.0.1:8000")).rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    if key := admin_key or os.environ.get(ADMIN_KEY_VARIABLE):
        return url, key
    if url == os.environ.get("TINKER_BASE_URL", "").rstrip("/") and (key := os.environ.get("TINKER_API_KEY")):
        return url, key.removeprefix("tml-")  # `longrein tinker` has one key for its API and its gateway.
    if here := serving.get(url.replace("//localhost:", "//127.0.0.1:")):
        return url, here.admin_key()
    raise LongreinError(
        f"No run under ./runs is serving at {url}. Start `longrein serve` here, or set {ADMIN_KEY_VARIABLE} to the "
        "gateway's admin key, which is in its run folder's admin.key."
    )
