"""The Megatron backend, as far as it is known without torch: its settings, layouts and memory."""

from typing import Any

from typing_extensions import override

from longrein.runtime.extras import require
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

_TESTED_MIXTURES = {"mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3"}


class MegatronBackend(Backend):
    """megatron-core, for a model that needs pipeline stages or its experts spread over GPUs. It has no CPU offload."""

    supported_settings = frozenset(OPTIONAL_SETTINGS) - {"cpu_offload"}
    supports_colocation = True

    @override
    def build(self, config: BackendConfig, context: RankContext) -> BackendRuntime:
        from longrein.trainer.backends.megatron.runtime import MegatronRuntime

        return MegatronRuntime(config, context)

    @override
    def check_installed(self) -> None:
        require("mbridge", "megatron", "The Megatron backend")

    @override
    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        return uneven_split(layout, model_config, expert_parts=layout.expert_parallel)

    @override
    def suits_mixture(self, model_type: str) -> bool:
        return model_type in _TESTED_MIXTURES

    @override
    def estimate_memory(self, layout: ParallelLayout, model: ModelSize, *, value_bytes: int) -> RankMemory:
        dense = model.total - model.embeddings - model.routed_experts
        in_layers = dense / layout.tensor_parallel + model.routed_experts / layout.expert_parallel
        # In a pipeline, the first stage has the embedding and the last has the head.
        at_ends = model.embeddings if layout.pipeline_parallel == 1 else model.head
        held = in_layers / layout.pipeline_parallel + at_ends / layout.tensor_parallel
        trained = held * model.trained / model.total
        weights = trained * value_bytes
        if model.is_frozen:
            weights += held * value_bytes

        # Each rank has its own gradient. Only the masters and AdamW's moments are divided among all ranks.
        return RankMemory(
            weights=weights, optimizer=trained * 4 + model.trained * 12 / layout.ranks, gradients=trained * 4
        )
