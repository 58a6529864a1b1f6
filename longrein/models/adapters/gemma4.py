"""The model adapter for Gemma 4."""

from longrein.models.adapters.base import ModelAdapter, lora_linear_names

_ROUTER_PROJECTION = "proj"


class Gemma4Adapter(ModelAdapter):
    """Gemma 4, which transformers loads with its vision and audio towers.

    The towers' layers are named as the language model's are, but are wrappers that peft refuses to adapt.
    """

    lora_exclude_modules = r".*\.(vision|audio)_tower\..*"

    def lora_modules(self) -> set[str]:
        """Return the linear layers of the language model alone, without the one inside each router."""
        return lora_linear_names(self.model.get_decoder()) - {_ROUTER_PROJECTION}
