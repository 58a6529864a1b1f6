"""The routes for models are the same in all three providers' clients, so one body has the fields of all three."""

from collections.abc import Mapping, Sequence
from typing import Any

from longrein.gateway.policies import ServedPolicy
from longrein.gateway.protocols import anthropic, gemini, openai
from longrein.types.errors import RequestError


def describe(policy: ServedPolicy) -> dict[str, Any]:
    """Describe one policy. A reply may take all that the prompt leaves, so both limits are the context length."""
    name = policy.name
    length = policy.context_length
    for_openai = {"id": name, "object": "model", "created": 0, "owned_by": "longrein", "max_model_len": length}
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": length,
        "max_tokens": length,
    }
    return for_openai | for_anthropic | _for_gemini(policy)


def describe_all(policies: Sequence[ServedPolicy]) -> dict[str, Any]:
    """List the policies."""
    return {
        "object": "list",
        "data": list(map(describe, policies)),
        "has_more": False,
        "first_id": policies[0].name,
        "last_id": policies[-1].name,
        "models": list(map(_for_gemini, policies)),
    }


def error_body(error: RequestError, path: str, headers: Mapping[str, str]) -> dict[str, Any]:
    """Put an error in the form of the provider whose client has sent the request."""
    if "/v1beta/" in path or "x-goog-api-key" in headers:
        return gemini.error_body(error)
    if "anthropic-version" in headers:
        return anthropic.error_body(error)
    return openai.error_body(error)


def _for_gemini(policy: ServedPolicy) -> dict[str, Any]:
    return {
        "name": f"models/{policy.name}",
        "displayName": policy.name,
        "inputTokenLimit": policy.context_length,
        "outputTokenLimit": policy.context_length,
        "supportedGenerationMethods": ["generateContent", "countTokens"],
    }
