"""Drawing one token, with logprobs that mean what SGLang's do."""

from collections.abc import Sequence

import msgspec
import torch

_GREEDY_TEMPERATURE = 1e-6


class SamplingParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The `sampling_params` of a request, with SGLang's names and defaults."""

    max_new_tokens: int = 128
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: list[str] = []
    stop_token_ids: list[int] = []
    sampling_seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    json_schema: str | None = None


def draw(
    logits: torch.Tensor,  # [vocabulary] float32
    params: SamplingParams,
    so_far: Sequence[int],
    generator: torch.Generator,
) -> tuple[int, torch.Tensor]:
    """Draw a token. Returns it with every token's logprob: after penalties and temperature, before top-k and top-p."""
    if params.presence_penalty or params.frequency_penalty:
        counts = torch.bincount(torch.tensor(so_far, dtype=torch.long), minlength=len(logits))
        logits = logits - params.frequency_penalty * counts - params.presence_penalty * counts.clamp(max=1)
    if params.logit_bias:
        biases = torch.tensor(list(params.logit_bias.values()))
        logits = logits.index_add(0, torch.tensor(list(params.logit_bias)), biases)
    if params.temperature < _GREEDY_TEMPERATURE or params.top_k == 1:
        return int(logits.argmax()), logits.log_softmax(-1)

    logprobs = (logits / params.temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    if params.top_k > 0 or params.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        excluded = ranked.cumsum(0) - ranked > params.top_p
        if params.top_k > 0:
            excluded[params.top_k :] = True
        probabilities[order[excluded]] = 0
    cumulative = probabilities.cumsum(0, dtype=torch.float64)
    point = torch.rand((), dtype=torch.float64, generator=generator) * cumulative[-1]
    return int(torch.searchsorted(cumulative, point, right=True)), logprobs
