"""The FSDP backend, as far as it is known without torch: its settings, layouts and memory."""

from typing import Any

from typing_extensions import override

from longrein.trainer.backends.base import (
    OPTIONAL_SETTINGS,
    Backend,
    BackendRuntime,
    ModelSize,
    RankContext,
    RankMemory,
)
from longrein.trainer.config import BackendConfig
from longrein.trainer.layouts import ParallelLayout, uneven_split


class FsdpBackend(Backend):
    """torch's FSDP2 around the model's own transformers code, with tensor and context parallelism and CPU offload."""

    supported_settings = frozenset(OPTIONAL_SETTINGS) - {"pipeline_parallel", "expert_parallel"}
    supports_colocation = True

    @override
    def build(self, config: BackendConfig, context: RankContext) -> BackendRuntime:
        from longrein.trainer.backends.fsdp.runtime import FsdpRuntime

        return FsdpRuntime(config, context)

    @override
    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        # The ranks that split a layer take whole experts.
        return uneven_split(layout, model_config, expert_parts=layout.tensor_parallel)

    @override
    def estimate_memory(self, layout: ParallelLayout, model: ModelSize, *, value_bytes: int) -> RankMemory:
        # Tensor parallelism leaves the embeddings whole.
        held = (model.total + model.embeddings * (layout.tensor_parallel - 1)) / layout.ranks
        trained = held * model.trained / model.total
        weights = trained * 4
        if model.is_frozen:
            weights += held * value_bytes

        optimizer = trained * 12  # The gradient and AdamW's two moments.
        if value_bytes == 4:
            optimizer += trained * 4  # In fp32, the rounded weights are a copy of the masters.

        # A pass holds the embeddings, one layer and the next whole. Their gradients are reduced in fp32.
        gathered = model.embeddings + 2 * model.largest_layer / layout.tensor_parallel
        gathered_bytes = value_bytes if model.is_frozen else 2 * value_bytes + 4
        return RankMemory(
            weights=weights, optimizer=optimizer, gathered=gathered * gathered_bytes, gradients=trained * 4
        )
