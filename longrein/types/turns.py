"""A turn: one model call, with the exact tokens that went in and came out."""

from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from longrein.types.media import MediaSpan
from longrein.types.messages import Message, TemplateArgs

Ids = NDArray[np.int32]
ExpertIds = NDArray[np.int16]
"""The experts that a mixture-of-experts model chose, with shape [positions, layers * experts chosen in each]."""
NO_ROUTED_EXPERTS: ExpertIds = np.zeros((0, 0), "<i2")
FinishReason = Literal["end", "stop_string", "length"]
PolicyId = str
"""The name of one of a run's models."""
DEFAULT_POLICY: PolicyId = "policy"
"""The id of the only policy of a config that has no `[policies]`."""


def as_ids(values: Any) -> Ids:
    """Convert a sequence of token ids to the array type that is stored and hashed."""
    return np.asarray(values, dtype="<i4")


def hash_arrays(*arrays: NDArray[Any]) -> str:
    """Hash the bytes of the arrays, one after another."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def common_prefix(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Count the leading positions at which two arrays are equal."""
    length = min(len(first), len(second))
    if first[:length].tobytes() == second[:length].tobytes():  # The usual case, and quicker than comparing numbers.
        return length
    differs = first[:length] != second[:length]
    position = int(differs.argmax())
    # The bytes also differ where equal numbers have two widths, as the keys of text and of media do.
    return position if differs[position] else length


class RoutedExperts(msgspec.Struct, frozen=True):
    """The experts chosen along one branch of an episode.

    They stay in their turns' arrays until they are needed, because they are large and an episode may have many
    branches.
    """

    runs: list[tuple[int, ExpertIds]]
    """Each array with its first position. Where two cover a position, the later one holds."""

    def between(self, start: int, end: int) -> ExpertIds:
        """Return one array of the experts at the positions from `start` up to `end`."""
        width = self.runs[0][1].shape[1]
        experts = np.empty((end - start, width), "<i2")
        for first, run in self.runs:
            rows = run[max(start - first, 0) : max(end - first, 0)]
            offset = max(first - start, 0)
            experts[offset : offset + len(rows)] = rows
        return experts


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings with which a reply is drawn."""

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
        """Whether the likeliest token is always taken."""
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
    """The number of the earlier turn, or None if `messages` is the whole request."""
    kept: int = 0
    """How many of the base turn's request messages come first."""
    template_args: TemplateArgs | None = msgspec.field(default=None, name="framing")
    """The tools and template arguments, or None when they are the base turn's."""
    raw: bool = False
    """Whether the prompt came as text or ids, and not as messages."""


class Turn(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """One model call, as a node of its episode's token tree.

    A turn keeps only the tokens that are new. Its prompt is the first `shared` tokens of its parent's prompt and reply,
    followed by the start of `run`. The rest of `run` is what the model sampled.
    """

    episode: str
    number: int
    """The turn's place in its episode, counted from 0 in the order in which replies ended."""
    call: str
    """The id of the request, which the id of its reply ends with."""
    choice: int
    """Which of that request's replies this is."""
    policy: str
    side: bool
    """Whether the turn answers a side call, such as one for a title."""
    parent: int | None
    """The number of the turn with which the prompt shares the longest prefix, or None if it shares none."""
    shared: int
    """The length of that prefix."""
    run: Ids
    """The rest of the prompt, and then the sampled tokens."""
    media: tuple[MediaSpan, ...] = ()
    """The media in `run`, with positions counted from the start of `run`."""
    prompt_hash: str
    """The `ModelInput.digest()` of the prompt that went to the engine."""
    prefill: Ids
    """The end of the prompt that is the start of the reply, such as the opening of a required call."""
    logprobs: NDArray[np.float64]
    """The engine's logprob of each sampled token."""
    versions: Ids
    """The weight version that sampled each token."""
    sampled_hash: str
    """A hash of the ids, logprobs and versions that came back from the engine."""
    request: RecordedRequest
    reply: Message
    trimmed: bool
    """Whether the reply leaves out something that was sampled: a stop string, or a call too many."""
    sampling: Sampling
    finish_reason: FinishReason
    started: float
    ended: float
    delivered: bool = True
    """Whether the harness got the whole reply."""
    routed_experts: ExpertIds = NO_ROUTED_EXPERTS
    """The experts that the engine chose, from the position before `run` to the last but one, if it returned them."""

    @property
    def prompt_length(self) -> int:
        """The number of tokens in the whole prompt."""
        return self.length - len(self.logprobs)

    @property
    def length(self) -> int:
        """The number of tokens in the whole prompt and the reply."""
        return self.shared + len(self.run)

    @property
    def sampled(self) -> Ids:
        """The ids that the model sampled."""
        return self.run[len(self.run) - len(self.logprobs) :]

    @property
    def body(self) -> Ids:
        """The ids of the reply, with its prefill and without the token that ended it."""
        ids = self.sampled
        if self.finish_reason == "end":
            ids = ids[:-1]
        if len(self.prefill):
            ids = np.concatenate([self.prefill, ids])
        return ids

    @property
    def hosted(self) -> bool:
        """Whether a hosted model answered. Then there are no tokens, and `policy` is what the config calls it."""
        return self.length == 0

    @property
    def free_length(self) -> int:
        """How many of the first sampled tokens came from the model's own distribution. Only those can be trained."""
        if replace(self.sampling, json_schema=None).steered:
            return 0
        if self.sampling.json_schema:
            return self.sampling.schema_from
        return len(self.logprobs)

    def free_part(self) -> "Turn":
        """Cut the turn to `free_length`, for scoring its tokens. Its reply and hashes stay the whole turn's."""
        count = self.free_length
        run = self.run[: self.prompt_length - self.shared + count]
        return replace(self, run=run, logprobs=self.logprobs[:count], versions=self.versions[:count])

    @property
    def trainable(self) -> bool:
        """Whether the turn's tokens may be training targets, and not only context."""
        all_steered = self.sampling.steered and not self.free_length
        return self.delivered and not (self.hosted or self.side or self.sampling.greedy or all_steered)

    def summary(self) -> dict[str, Any]:
        """Describe the turn as the episode routes and exports give it."""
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
