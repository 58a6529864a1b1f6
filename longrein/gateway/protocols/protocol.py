"""What a wire protocol has to provide. It only translates: the route does all the waiting and sending."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from longrein.engines.generation import Generation
from longrein.gateway.conversation_state import Kept
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import LongreinError
from longrein.types.messages import Part

Recall = Callable[[str], Any]
"""Gives what the request's episode keeps under a name, or None. Such a name ends with `_` and the id of a call."""


@dataclass(frozen=True)
class Head:
    """What is known of a reply before it is sampled."""

    call: str
    """The call's id, which the reply's own id ends with."""
    model: str
    vocabulary: Vocabulary
    kept: Kept
    """Where to leave what a later request of the episode may name."""


class Writer(Protocol):
    """Spells one reply, either `whole` or as a stream: `opening`, any `pieces`, then `closing` or `failure`."""

    def whole(self, answers: list[CompletionResult]) -> Any: ...

    def opening(self, prompt_tokens: int) -> bytes: ...

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes: ...

    def keep_alive(self) -> bytes:
        """What this protocol's clients take as a sign of life, and which adds nothing to the reply."""

    def closing(self, answers: list[CompletionResult]) -> bytes: ...

    def failure(self, error: LongreinError) -> bytes: ...


class WireRequest(Protocol):
    @property
    def model(self) -> Any: ...

    @property
    def stream(self) -> bool | None: ...

    def ask(self) -> CompletionRequest: ...

    def writer(self, head: Head) -> Writer: ...


class WireProtocol(Protocol):
    """A module of this package."""

    def read(self, body: bytes, address: Mapping[str, str], recall: Recall) -> WireRequest:
        """`address` has the parameters of the path and the query."""

    def error_body(self, error: LongreinError) -> dict[str, Any]: ...


def data_events(*bodies: Any) -> bytes:
    return b"".join([b"data: %s\n\n" % msgspec.json.encode(body) for body in bodies])


def named_events(bodies: Iterator[dict[str, Any]] | list[dict[str, Any]]) -> bytes:
    """Each is encoded before the next is made, so a generator may go on changing what it has given."""
    return b"".join(b"event: %s\ndata: %s\n\n" % (body["type"].encode(), msgspec.json.encode(body)) for body in bodies)
