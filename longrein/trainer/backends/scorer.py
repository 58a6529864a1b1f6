"""A transformers model as the trainer runs it: from a tree's nodes to a score for each target."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from longrein.models.lora import LoRAWeights
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.logprobs import capped, logits_of, token_scores
from longrein.trainer.targets import LossInputs
from longrein.types.errors import LongreinError


class Scorer(torch.nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self._head = head
        config = model.config.get_text_config()
        self._cap: float = getattr(config, "final_logit_softcapping", None) or 0.0
        self._scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1) or 1)
        self._layers: int = config.num_hidden_layers
        self._checked = False
        self.head_adapter: LoRAWeights | None = None

    def forward(self, positions: Tensor, targets: LossInputs, **inputs: Any) -> tuple[Tensor, Tensor]:
        """`positions` has the node that predicts each target, and `inputs` go to the model."""
        states, run = [], self.model.base_model if self._head == "scalar" else partial(self.model, logits_to_keep=1)
        with self.model.base_model.register_forward_hook(lambda *call: states.append(call[2].last_hidden_state[0])):
            output = run(**inputs, use_cache=False)
        if "tree" in inputs and inputs["tree"].calls < self._layers:
            raise self._refusal("has layers that go round the tree attention")
        if self._head == "scalar":
            values = states[0][positions].float() @ self.model.score.weight[0].float()
            return values, torch.zeros_like(values)
        if not self._checked:
            self._check(states[0][-1:], output.logits[0])
        hidden, weight, more = self._factors(states[0][positions])
        scores: tuple[Tensor, Tensor] = token_scores(
            hidden, weight, targets.tokens, targets.temperatures, self._cap, more
        )
        return scores

    def _factors(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The matrices that `logits_of` takes."""
        head, adapter = self.model.get_output_embeddings(), self.head_adapter
        hidden, weight = states, head.weight
        if head.bias is not None:
            hidden = torch.nn.functional.pad(hidden, (0, 1), value=1)
            weight = torch.cat([weight, head.bias[:, None]], 1)
        if adapter is not None:
            hidden = torch.cat([hidden, adapter.lowered(states)], 1)
        return hidden * self._scale, weight, adapter.up if adapter else None

    @torch.no_grad()
    def _check(self, hidden: Tensor, expected: Tensor) -> None:
        """Some architectures do more to their logits than their config tells."""
        ours = capped(logits_of(*self._factors(hidden)), self._cap)
        if ours.shape != expected.shape or (ours - expected).norm() > 0.02 * expected.float().norm():
            raise self._refusal("changes its logits in a way that the trainer does not know")
        self._checked = True

    def _refusal(self, why: str) -> LongreinError:
        return LongreinError(f"{type(self.model).__name__} {why}, so it would train wrongly. Use another model.")
