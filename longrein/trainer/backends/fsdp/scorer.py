"""A transformers model as the trainer runs it: from a tree's nodes to a score for each target."""

from typing import Any

import torch
from torch import Tensor

from longrein.models.lora import LoRAWeights
from longrein.models.tree_attention import token_mixing_layers
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.torch_common.logprobs import capped, logits_of, token_scores
from longrein.types.errors import LongreinError

_LOGITS_TOLERANCE = 0.02
"""The relative error of the logits that bf16 arithmetic may explain."""


class Scorer(torch.nn.Module):
    """Runs the model up to its last hidden states, and applies the head only where there are targets."""

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self.head_adapter: LoRAWeights | None = None
        """What the active adapter adds to the head, whose own forward method is not used."""
        self._head = head
        config = model.config.get_text_config()
        self._cap: float = getattr(config, "final_logit_softcapping", None) or 0.0
        self._scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1) or 1)
        self._token_mixing_layers = token_mixing_layers(config)
        self._logits_checked = False

    def forward(
        self, positions: Tensor, tokens: Tensor, temperatures: Tensor, **inputs: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores and entropies of `tokens`, which the nodes at `positions` predict from the `inputs`.

        The third result is the last hidden state of every node, detached.
        """
        if self._head == "scalar":
            states = self.model.base_model(**inputs, use_cache=False).last_hidden_state[0]
            self._check_attention(inputs)
            values = states[positions].float() @ self.model.score.weight[0].float()
            return values, torch.zeros_like(values), states.detach()

        # Asked for the last logits by a number, Gemma 4 would skip the other nodes in the layers that share keys.
        last_node = positions.new_full([1], -1)
        outputs = []
        with self.model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            last_logits = self.model(**inputs, use_cache=False, logits_to_keep=last_node).logits[0]
        self._check_attention(inputs)
        states = outputs[0].last_hidden_state[0]
        if not self._logits_checked:
            self._check_logits(states[-1:], last_logits)
        hidden, weight, adapter_weight = self._head_factors(states[positions])
        scores, entropies = token_scores(hidden, weight, tokens, temperatures, self._cap, adapter_weight)
        return scores, entropies, states.detach()

    def _head_factors(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the matrices that `logits_of` takes, with the head's bias and adapter as further columns."""
        head = self.model.get_output_embeddings()
        hidden = states
        weight = head.weight
        if head.bias is not None:
            hidden = torch.nn.functional.pad(hidden, (0, 1), value=1)
            weight = torch.cat([weight, head.bias[:, None]], 1)
        if self.head_adapter is None:
            return hidden * self._scale, weight, None
        hidden = torch.cat([hidden, self.head_adapter.lowered(states)], 1)
        return hidden * self._scale, weight, self.head_adapter.up

    def _check_attention(self, inputs: dict[str, Any]) -> None:
        calls = sum(inputs[name].calls for name in ("tree", "recurrence") if name in inputs)
        if "tree" in inputs and calls < self._token_mixing_layers:
            raise self._refusal("has layers that go round the tree attention")

    @torch.no_grad()
    def _check_logits(self, states: Tensor, expected: Tensor) -> None:
        """Refuse an architecture that does more to its logits than its config tells."""
        logits = capped(logits_of(*self._head_factors(states)), self._cap)
        if logits.shape != expected.shape or (logits - expected).norm() > _LOGITS_TOLERANCE * expected.float().norm():
            raise self._refusal("changes its logits in a way that the trainer does not know")
        self._logits_checked = True

    def _refusal(self, reason: str) -> LongreinError:
        return LongreinError(f"{type(self.model).__name__} {reason}, so it would train wrongly. Use another model.")
