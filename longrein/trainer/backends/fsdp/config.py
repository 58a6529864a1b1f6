"""The FSDP backend, as far as it is known without torch: its settings, layouts and memory."""

from pathlib import Path
from typing import Any

from typing_extensions import override

from longrein.runtime.extras import is_installed
from longrein.trainer.backends.base import (
    OPTIONAL_SETTINGS,
    Backend,
    BackendRuntime,
    Head,
    ModelSize,
    RankContext,
    RankMemory,
)
from longrein.trainer.config import BackendConfig
from longrein.trainer.layouts import ParallelLayout, uneven_split


class FsdpBackend(Backend):
    """torch's FSDP2 around the model's own transformers code, with tensor, context and expert parallelism."""

    supported_settings = frozenset(OPTIONAL_SETTINGS) - {"pipeline_parallel"}
    supports_colocation = True

    @override
    def build(self, config: BackendConfig, context: RankContext) -> BackendRuntime:
        from longrein.trainer.backends.fsdp.runtime import FsdpRuntime

        return FsdpRuntime(config, context)

    @override
    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        return uneven_split(layout, model_config, expert_parts=_expert_parts(layout))

    @override
    def check_model(self, config: BackendConfig, folder: Path, *, head: Head) -> None:
        if not is_installed("torch"):  # A cluster's controller may lack it. The ranks make the same checks.
            return
        from longrein.models.adapters.base import model_adapter_for
        from longrein.models.tree_attention import empty_model
        from longrein.trainer.backends.fsdp.support import check_supported

        check_supported(model_adapter_for(empty_model(folder, scalar=head == "scalar")), config)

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
        expert_share = model.routed_experts / (model.total - model.embeddings)
        layer_share = expert_share / _expert_parts(layout) + (1 - expert_share) / layout.tensor_parallel
        gathered = model.embeddings + 2 * model.largest_layer * layer_share
        gathered_bytes = value_bytes if model.is_frozen else 2 * value_bytes + 4
        return RankMemory(
            weights=weights, optimizer=optimizer, gathered=gathered * gathered_bytes, gradients=trained * 4
        )


def _expert_parts(layout: ParallelLayout) -> int:
    """Return how many ranks divide a layer's experts. Without expert parallelism, those that split the layer do."""
    return layout.expert_parallel if layout.expert_parallel > 1 else layout.tensor_parallel
