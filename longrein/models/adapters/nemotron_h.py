"""The model adapter for Nemotron-H and Nemotron 3."""

from longrein.models.adapters.base import ModelAdapter


class NemotronHAdapter(ModelAdapter):
    """Nemotron-H and Nemotron 3, most of whose attention is replaced by Mamba-2."""

    def lora_modules(self) -> set[str]:
        """Leave out Mamba's output projection, which peft refuses to adapt because a fused kernel goes round it."""
        return super().lora_modules() - {"out_proj"}
