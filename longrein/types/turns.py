"""A turn: one model call, with the exact tokens that went in and came out."""

from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from longrein.types.messages import Message, TemplateArgs

Ids = NDArray[np.int32]
Routes = NDArray[np.int16]
"""[positions, layers * experts chosen in each]."""
NO_ROUTES: Routes = np.zeros((0, 0), "<i2")
FinishReason = Literal["end", "stop_string", "length"]
DEFAULT_POLICY = "policy"


def as_ids(values: Any) -> Ids:
    return np.asarray(values, dtype="<i4")


def hash_arrays(*arrays: NDArray[Any]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def common_prefix(a: Ids, b: Ids) -> int:
    """How many leading ids the two share."""
    length = min(len(a), len(b))
    if a[:length].tobytes() == b[:length].tobytes():
        return length
    return int((a[:length] != b[:length]).argmax())


class RoutedExperts(msgspec.Struct, frozen=True):
    """A branch's routes, left in its turns' arrays: they are large, and an episode may have many branches."""

    runs: list[tuple[int, Routes]]
    """Each with its first position. A later one takes the place of an earlier."""

    def between(self, start: int, end: int) -> Routes:
        routes = np.empty((end - start, self.runs[0][1].shape[1]), "<i2")
        for first, run in self.runs:
            rows = run[max(start - first, 0) : max(end - first, 0)]
            routes[max(first - start, 0) :][: len(rows)] = rows
        return routes


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a reply is drawn."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] | None = None
    json_schema: str | None = None
    schema_from: int = 0
    """In a stored turn, how many tokens were sampled before the schema began to bind, such as the reasoning."""

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def steered(self) -> bool:
        """Whether the engine's logprobs come from something other than the model's own distribution."""
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias or self.json_schema)

    @property
    def scoring_temperature(self) -> float:
        """The temperature of the recorded logprobs. Engines report raw ones for greedy decoding."""
        return 1.0 if self.greedy else self.temperature


class RecordedRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the harness sent, as a change to an earlier turn's request."""

    messages: tuple[Message, ...]
    """The messages after the `kept` ones."""
    base: int | None = None
    kept: int = 0
    """How many of the base turn's request messages come first."""
    template_args: TemplateArgs | None = msgspec.field(default=None, name="framing")
    """None when it is the base turn's."""
    raw: bool = False
    """Whether the prompt came as text or ids, and not as messages."""


class Turn(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """A node of an episode's token tree. Its prompt is `shared` tokens of its parent, then the start of `run`."""

    episode: str
    number: int
    call: str
    """The id of the request, which the id of its reply ends with."""
    choice: int
    """Which of that request's replies this is."""
    policy: str
    side: bool
    """Whether it is a side call, such as for a title."""
    parent: int | None
    shared: int
    run: Ids
    """The rest of its prompt, and then what it sampled."""
    prompt_hash: str
    """Of the ids that went to the engine."""
    prefill: Ids
    """The end of the prompt that is the start of the reply, such as the opening of a required call."""
    logprobs: NDArray[np.float64]
    """One for each sampled token."""
    versions: Ids
    sampled_hash: str
    """Of the ids, logprobs and versions that came back."""
    request: RecordedRequest
    reply: Message
    trimmed: bool
    """Whether the reply leaves out something that was sampled: a stop string, or a call too many."""
    sampling: Sampling
    finish_reason: FinishReason
    started: float
    ended: float
    delivered: bool = True
    routes: Routes = NO_ROUTES
    """The experts that the engine chose, from the position before `run` to the last but one, if it told them."""

    @property
    def prompt_length(self) -> int:
        return self.length - len(self.logprobs)

    @property
    def length(self) -> int:
        return self.shared + len(self.run)

    @property
    def sampled(self) -> Ids:
        return self.run[len(self.run) - len(self.logprobs) :]

    @property
    def body(self) -> Ids:
        """The ids of the reply, without the token that ended it."""
        said = self.sampled[:-1] if self.finish_reason == "end" else self.sampled
        return np.concatenate([self.prefill, said]) if len(self.prefill) else said

    @property
    def hosted(self) -> bool:
        """Whether a hosted model answered. Then there are no tokens, and `policy` is what the config calls it."""
        return self.length == 0

    @property
    def free_length(self) -> int:
        """How many of the first sampled tokens came from the model's own distribution. Only those can be trained."""
        if replace(self.sampling, json_schema=None).steered:
            return 0
        return self.sampling.schema_from if self.sampling.json_schema else len(self.logprobs)

    def free_part(self) -> "Turn":
        """The turn as far as `free_length`, for scoring its tokens. Its reply and hashes are still the whole turn's."""
        count = self.free_length
        run = self.run[: self.prompt_length - self.shared + count]
        return replace(self, run=run, logprobs=self.logprobs[:count], versions=self.versions[:count])

    @property
    def trainable(self) -> bool:
        all_steered = self.sampling.steered and not self.free_length
        return self.delivered and not (self.hosted or self.side or self.sampling.greedy or all_steered)

    def summary(self) -> dict[str, Any]:
        """As the episode routes and exports give it."""
        return {
            "number": self.number,
            "policy": self.policy,
            "side": self.side,
            "parent": self.parent,
            "shared_tokens": self.shared,
            "prompt_tokens": self.prompt_length,
            "completion_tokens": len(self.sampled),
            "temperature": self.sampling.temperature,
            "finish_reason": self.finish_reason,
            "delivered": self.delivered,
            "reply": self.reply.as_chat(),
        }
