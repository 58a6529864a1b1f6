"""What a wire protocol has to provide. It only translates: the route does all the waiting and sending."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from longrein.engines.generation import Generation
from longrein.gateway.conversation_state import ConversationState
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import LongreinError
from longrein.types.messages import Part

Recall = Callable[[str], Any]
"""A function that gives what the request's episode keeps under a name, or None. A name ends with `_` and a call id."""


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    """What is known of a reply before it is sampled."""

    call_id: str
    """The call's id, which the reply's own id ends with."""
    model: str
    vocabulary: Vocabulary | None
    """The vocabulary of the sampled tokens, or None if the model gives only text."""
    state: ConversationState
    """Where to leave what a later request of the episode may name."""


class ReplyWriter(Protocol):
    """The translation of one call's replies into a wire protocol.

    The route calls either `whole`, or for a stream `opening`, any `pieces` and `keep_alive`s, and then `closing` or
    `failure`.
    """

    def whole(self, results: list[CompletionResult]) -> Any:
        """Return the JSON body of a response that is not streamed."""

    def opening(self, prompt_tokens: int) -> bytes:
        """Return the events that begin a stream."""

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        """Return the events for the new pieces of the reply at an index. `generation` has its tokens so far."""

    def keep_alive(self) -> bytes:
        """Return what this protocol's clients take as a sign of life, and which adds nothing to the reply."""

    def closing(self, results: list[CompletionResult]) -> bytes:
        """Return the events that end a stream, after all its pieces."""

    def failure(self, error: LongreinError) -> bytes:
        """Return the events that end a stream with an error."""


class WireRequest(Protocol):
    """A request as one protocol has it.

    It lives only until `to_request` and `writer` have been called, so a writer must not hold on to its messages.
    """

    @property
    def model(self) -> Any:
        """The model that the request names."""

    @property
    def stream(self) -> bool | None:
        """Whether the reply is to be sent as events."""

    def to_request(self) -> CompletionRequest:
        """Translate the request, or raise a `RequestError` for what cannot be honored."""

    def writer(self, context: ReplyContext) -> ReplyWriter:
        """Make the writer of its reply."""


class WireProtocol(Protocol):
    """A provider's API.

    Each is a module of this package with these two functions. To add one, write that module and give it a path in
    `model_routes`.
    """

    def read(self, body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> WireRequest:
        """Parse a request's body, given the parameters of its path and its query."""

    def error_body(self, error: LongreinError) -> dict[str, Any]:
        """Put an error in the protocol's own form."""


def data_events(*bodies: Any) -> bytes:
    """Encode server-sent events that have only data."""
    return b"".join([b"data: %s\n\n" % msgspec.json.encode(body) for body in bodies])


def named_events(bodies: Iterator[dict[str, Any]] | list[dict[str, Any]]) -> bytes:
    """Encode server-sent events, each under the name in its `type`.

    Each is encoded before the next is made, so a generator may go on changing what it has given.
    """
    return b"".join(b"event: %s\ndata: %s\n\n" % (body["type"].encode(), msgspec.json.encode(body)) for body in bodies)
