"""The model adapter for a language model that is loaded together with its towers."""

from longrein.models.adapters.base import ModelAdapter, lora_linear_names


class MultimodalAdapter(ModelAdapter):
    """A model that transformers loads with its vision or audio tower, such as Mistral 3 or Qwen3-VL.

    Only its text is trained. A tower's layers may be named as the language model's are, so LoRA must leave them out.
    """

    lora_exclude_modules = r".*\.(vision|audio)_tower\..*"

    def lora_modules(self) -> set[str]:
        """Return the linear layers of the language model alone."""
        return lora_linear_names(self.model.get_decoder())
