"""The model adapter for Qwen3.5 and Qwen3.6."""

from torch import Tensor

from longrein.models.adapters.base import ModelAdapter


class Qwen35Adapter(ModelAdapter):
    """Qwen3.5 and Qwen3.6, dense or with experts, whose rotary positions have an axis for time, height and width."""

    def position_ids(self, text_positions: Tensor) -> Tensor:
        """Return [4, 1, tokens]: the position in the sequence, and then the three axes. In text, all four agree."""
        return text_positions.expand(4, -1, -1)
