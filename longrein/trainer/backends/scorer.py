"""A transformers model as the trainer runs it: from a tree's nodes to a score for each target."""

from typing import Any

import torch
from torch import Tensor

from longrein.core.errors import LongreinError
from longrein.trainer.backends.logprobs import capped, token_scores
from longrein.trainer.backends.policy import Head
from longrein.trainer.targets import Targets


class Scorer(torch.nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self._head = head
        config = model.config.get_text_config()
        self._cap: float = getattr(config, "final_logit_softcapping", None) or 0.0
        self._scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1) or 1)
        self._checked = False

    def forward(self, positions: Tensor, targets: Targets, **inputs: Any) -> tuple[Tensor, Tensor]:
        """`positions` has the node that predicts each target, and `inputs` go to the model."""
        if self._head == "scalar":
            hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state[0]
            values = hidden[positions].float() @ self.model.score.weight[0].float()
            return values, torch.zeros_like(values)
        states = []
        with self.model.base_model.register_forward_hook(lambda *call: states.append(call[2].last_hidden_state[0])):
            last_logits = self.model(**inputs, use_cache=False, logits_to_keep=1).logits[0]
        if not self._checked:
            self._check(states[0][-1:], last_logits)
        scores: tuple[Tensor, Tensor] = token_scores(
            *self._factors(states[0][positions]), targets.tokens, targets.temperatures, self._cap
        )
        return scores

    def _factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The two matrices whose product is the logits."""
        head = self.model.get_output_embeddings()
        weight = head.weight
        if head.bias is not None:
            hidden = torch.nn.functional.pad(hidden, (0, 1), value=1)
            weight = torch.cat([weight, head.bias[:, None]], 1)
        return hidden * self._scale, weight

    @torch.no_grad()
    def _check(self, hidden: Tensor, expected: Tensor) -> None:
        """Some architectures do more to their logits than their config tells."""
        hidden, weight = self._factors(hidden)
        ours = capped(hidden @ weight.T, self._cap)
        if ours.shape != expected.shape or (ours - expected).norm() > 0.02 * expected.float().norm():
            raise LongreinError(
                f"{type(self.model).__name__} changes its logits in a way that the trainer does not know, so its "
                "logprobs would be wrong. This architecture cannot be trained."
            )
        self._checked = True
