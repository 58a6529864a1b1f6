"""What a draft head minimizes: the cross-entropy of its distribution against the policy's, a few rows at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longrein.trainer.backends.torch_common.logprobs import row_chunks


@dataclass(frozen=True, kw_only=True)
class DraftLoss:
    """The loss of a draft head at some targets."""

    cross_entropies: Tensor  # [targets]
    agreements: Tensor  # [targets]
    """The policy's probability of the head's likeliest token, which is the chance that such a draft is accepted."""
    gradient: Tensor  # [targets, width]
    """The derivative of each cross-entropy by the head's state."""


@torch.no_grad()
def draft_loss(
    draft_states: Tensor,  # [targets, width]
    policy_states: Tensor,  # [targets, width]
    output_matrix: Tensor,  # [vocabulary, width]
    temperatures: Tensor,  # [targets]
) -> DraftLoss:
    """Compare the distributions that one output matrix makes of the head's states and of the policy's."""
    cross_entropies = temperatures.new_empty(len(temperatures))
    agreements = torch.empty_like(cross_entropies)
    gradient = torch.empty_like(draft_states)
    for rows in row_chunks(draft_states, output_matrix):
        temperature = temperatures[rows, None]
        probabilities = (policy_states[rows] @ output_matrix.T).float().div_(temperature).softmax(1)
        draft_logprobs = (draft_states[rows] @ output_matrix.T).float().div_(temperature).log_softmax(1)
        cross_entropies[rows] = -torch.linalg.vecdot(probabilities, draft_logprobs)
        agreements[rows] = probabilities.gather(1, draft_logprobs.argmax(1, keepdim=True))[:, 0]
        d_logits = draft_logprobs.exp_().sub_(probabilities).div_(temperature)
        gradient[rows] = d_logits.to(output_matrix.dtype) @ output_matrix
    return DraftLoss(cross_entropies=cross_entropies, agreements=agreements, gradient=gradient)
