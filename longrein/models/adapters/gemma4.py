"""The model adapter for Gemma 4."""

import re
from typing import Any

from torch import Tensor

from longrein.models.adapters.base import ExpertRouter
from longrein.models.adapters.multimodal import MultimodalAdapter

_ROUTER_PROJECTION = "proj"
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")


class Gemma4Router(ExpertRouter):
    """A router that normalizes and scales its input before it scores the experts."""

    @property
    def expert_count(self) -> int:
        """The number of experts that it chooses among."""
        return len(self.module.per_expert_scale)

    def logits(self, rows: Tensor) -> Tensor:
        """Return the fp32 score of each expert for each row of the router's input."""
        scaled: Tensor = self.module.norm(rows) * self.module.scale * self.module.scalar_root_size
        logits: Tensor = scaled.float() @ self.module.proj.weight.float().T
        return logits


class Gemma4Adapter(MultimodalAdapter):
    """Gemma 4: dense, with experts, with layers that share keys and values, or with no towers."""

    def router_of(self, layer: int, module: Any) -> ExpertRouter | None:
        """Describe a layer's router, whose matrix is in a linear layer of its own."""
        return Gemma4Router(layer=layer, module=module)

    def lora_modules(self) -> set[str]:
        """Return the linear layers of the language model alone, without the one inside each router."""
        return super().lora_modules() - {_ROUTER_PROJECTION}

    def is_untrained_part(self, tensor_name: str) -> bool:
        """Count the unused projections too, which a checkpoint has for the layers that reuse others' keys."""
        config = self.model.config.get_text_config()
        projection = _KEYS_AND_VALUES.search(tensor_name)
        if projection and int(projection[1]) >= config.num_hidden_layers - config.num_kv_shared_layers:
            return True
        return super().is_untrained_part(tensor_name)
