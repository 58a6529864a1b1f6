"""The inputs of a recurrent layer's scan."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ScanInputs:
    """What each token writes to a recurrent state and reads from it.

    Each head has a state S of shape [key width, value width]. A token first multiplies S by `exp(log_decay)`.

    - With no `beta`, the rule is Mamba-2's (arXiv:2405.21060). The token adds `outer(key, value)` to S, and its output
      is `query @ S`.
    - With a `beta`, it is the gated delta rule (arXiv:2412.06464). Queries and keys are first scaled to a length of
      one. The token adds `outer(key, beta * (value - key @ S))`, and its output is `query @ S / sqrt(key width)`.

    Each key head serves an equal run of the heads.
    """

    query: Tensor  # [tokens, key heads, key width]
    key: Tensor  # [tokens, key heads, key width]
    value: Tensor  # [tokens, heads, value width]
    log_decay: Tensor  # [tokens, heads], in fp32
    beta: Tensor | None = None  # [tokens, heads]

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that are present, by the names of their fields."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def for_every_head(self, tensor: Tensor) -> Tensor:
        """Repeat the heads of the queries or the keys, so that there is one for each head of the values."""
        return tensor.repeat_interleave(self.value.shape[1] // tensor.shape[1], dim=1)
