"""Who may call the model, and reading what they send."""

from dataclasses import dataclass

from starlette.requests import Request

from longrein.gateway.episodes import KEY_PREFIX, EpisodeRegistry
from longrein.gateway.limits import RequestLoad
from longrein.gateway.request_body import read_body
from longrein.gateway.sessions import LiveEpisode
from longrein.redaction.masking import masked_request
from longrein.runtime.http import bearer, could_be_web_page
from longrein.telemetry.logs import warn_once
from longrein.types.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class ModelAccess:
    """The check of an episode's key, which opens the model's routes and no others."""

    episodes: EpisodeRegistry
    any_key: bool
    """Whether a program on this machine may also call with no episode's key."""

    async def authenticate(self, http: Request) -> LiveEpisode | None:
        """Return the episode of a request's key, or None if it has none and needs none. Otherwise refuse it."""
        key = _episode_key(http)
        if key is not None:
            episode = await self.episodes.with_key(key)
            if episode is None:
                raise RequestError("This key's episode has ended, or is on another gateway.", status=401)
            return episode
        if not self.any_key:
            raise RequestError("Use the `api_key` that POST /episodes gives.", status=401, code="invalid_api_key")
        if could_be_web_page(http):
            raise RequestError(
                "A web page could have sent this request, as it has an Origin header or its Host is not localhost. "
                "Such a request needs the `api_key` that POST /episodes gives.",
                status=403,
            )
        return None

    async def admit(self, http: Request) -> tuple[LiveEpisode | None, bytes]:
        """Authenticate a request and read its body, for a route that answers at once."""
        episode = await self.authenticate(http)
        with load_of(episode).counting(http) as counted:
            return episode, await read_masked_body(counted)


def load_of(episode: LiveEpisode | None) -> RequestLoad:
    """Return the load that a request counts toward. One with no key counts alone."""
    return episode.load if episode else RequestLoad()


async def read_masked_body(http: Request) -> bytes:
    """Read a request's body, and mask any secret before it is parsed, so what is stored is what the model saw."""
    body, settings = masked_request(await read_body(http))
    for setting in settings:
        warn_once(
            f"An agent sent the model a key from {setting}, and the model saw <not stored> in its place. If that is "
            "no key, name its setting or variable in secrets.show."
        )
    return body


def _episode_key(http: Request) -> str | None:
    """Find our key wherever a client can put one. It may send a provider's key as well."""
    keys = (
        http.path_params.get("key"),
        bearer(http),
        http.headers.get("x-api-key"),
        http.headers.get("x-goog-api-key"),
        http.query_params.get("key"),
    )
    return next((key for key in keys if key and key.startswith(KEY_PREFIX)), None)
