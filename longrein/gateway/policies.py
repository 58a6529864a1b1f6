"""The policies that a gateway serves, and which of them a request's `model` selects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from longrein.engines.generation import GenerateRequest, Generation, OnTokens
from longrein.engines.router import SessionAffinity
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.errors import RequestError, suggest
from longrein.types.turns import DEFAULT_POLICY


class Engines(Protocol):
    """What samples a policy, such as a `Router`."""

    @property
    def returns_routed_experts(self) -> bool: ...

    async def generate(
        self, request: GenerateRequest, affinity: SessionAffinity, on_tokens: OnTokens = None
    ) -> Generation: ...


@dataclass(frozen=True)
class ServedPolicy:
    id: str
    """What its turns record. Only turns with one id share tokens, sequences and an order of versions."""
    name: str
    """What its replies and `GET /v1/models` call it."""
    model: ChatModel
    context_length: int
    engines: Engines
    hosted: str | None = None
    """A litellm model that answers every call, in place of the engines."""


class Policies(Protocol):
    @property
    def listed(self) -> Sequence[ServedPolicy]:
        """What `GET /v1/models` shows: at least one."""

    async def find(self, name: str) -> ServedPolicy:
        """By a request's `model`, which may be empty, or by a policy's id. Raises a `RequestError` if there is none."""


class OnePolicy:
    """It answers to every name."""

    def __init__(self, policy: ServedPolicy) -> None:
        self.listed = (policy,)

    async def find(self, name: str) -> ServedPolicy:
        return self.listed[0]


class NamedPolicies:
    """Each answers to its own name, and the first also to the one that every harness is told."""

    def __init__(self, policies: Sequence[ServedPolicy]) -> None:
        self.listed = policies
        self._by_name = {DEFAULT_POLICY: policies[0]} | {policy.id: policy for policy in policies}

    async def find(self, name: str) -> ServedPolicy:
        if name not in self._by_name:
            known = [policy.id for policy in self.listed]
            message = f"The model {name[:100]!r} is none of this run's policies. {suggest(name[:100], known)}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        return self._by_name[name]
