"""What mbridge knows of an architecture: its Megatron config, and its tensors' names and forms on each side."""

import copy
import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import fsdp

from longrein.types.errors import LongreinError

# mbridge imports this name, which we do not use and megatron-core 0.21 has moved.
vars(fsdp).setdefault("FullyShardedDataParallel", type("Absent", (), {}))
from mbridge.core import LLMBridge  # noqa: E402
from mbridge.core.bridge import _MODEL_REGISTRY  # noqa: E402

MODELS = {
    kind: bridge
    for kind, bridge in _MODEL_REGISTRY.items()
    if issubclass(bridge, LLMBridge) and bridge._get_transformer_layer_spec is LLMBridge._get_transformer_layer_spec
}
"""Those that are made of Megatron's own layers."""


def bridge_for(source: Any, dtype: torch.dtype, *, fused: bool) -> Any:
    """`source` is transformers' config. With `fused`, the layers are to be Transformer Engine's."""
    if source.model_type not in MODELS:
        raise refusal(source, f"mbridge converts only {', '.join(sorted(MODELS))}")
    if source.hidden_act != "silu" or not getattr(source, "rope_interleave", True):
        raise refusal(source, "its activation or its rotary layout is not the usual one")
    theirs, ours = MODELS[source.model_type], _settings(source, fused) | _routing(source)

    class Bridge(theirs):  # type: ignore[misc, valid-type]
        def _build_base_config(self, **settings: Any) -> Any:
            if settings.pop("max_position_embeddings", None):  # Latent attention. A `Stage` gives it its angles.
                settings["rope_type"] = "rope"
            return super()._build_base_config(**settings | ours)

        def _adjust_mapping_for_shared_weights(self) -> None:
            """It would change the names for every model of the kind."""

    config = copy.copy(source)
    config.rope_theta = source.rope_parameters["rope_theta"]  # Where transformers 4 had it.
    bridge = Bridge(config, dtype)
    bridge.dtype = None  # So that it converts tensors and does not round them.
    return bridge


def refusal(source: Any, why: str) -> LongreinError:
    return LongreinError(f'Megatron cannot train this {source.model_type}: {why}. Set trainer.backend = "fsdp".')


def _settings(source: Any, fused: bool) -> dict[str, Any]:
    layers, stages = source.num_hidden_layers, parallel_state.get_pipeline_model_parallel_world_size()
    last = layers - math.ceil(layers / stages) * (stages - 1)
    return {
        "num_layers_in_last_pipeline_stage": last if layers % stages else None,
        "perform_initialization": False,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "mtp_num_layers": None,
        "attention_backend": "auto",
        "calculate_per_token_loss": True,  # With it nothing is averaged, and our loss is a plain sum.
        "disable_bf16_reduced_precision_matmul": False,
        **dict.fromkeys(
            ("moe_grouped_gemm", "moe_permute_fusion", "persist_layer_norm", "bias_activation_fusion"), fused
        ),
        **dict.fromkeys(("bias_dropout_fusion", "masked_softmax_fusion", "moe_shared_expert_overlap"), False),
    }


def _routing(source: Any) -> dict[str, Any]:
    """mbridge leaves out some of how transformers and the engines route."""
    if not hasattr(source, "num_experts_per_tok"):
        return {}
    settings = {"moe_router_load_balancing_type": "none", "moe_aux_loss_coeff": 0, "moe_router_bias_update_rate": 0}
    settings["moe_shared_expert_gate"] = hasattr(source, "shared_expert_intermediate_size")
    normalised = getattr(source, "norm_topk_prob", True)
    if not hasattr(source, "n_group"):
        return settings | {"moe_router_pre_softmax": not normalised}
    if not normalised:
        raise refusal(source, "its sigmoid router does not normalise its weights")
    if source.n_group > 1 and source.num_experts_per_tok // source.topk_group != 2:
        raise refusal(source, "Megatron would rank its groups of experts otherwise than the engine does")
    groups = {"moe_router_num_groups": source.n_group, "moe_router_group_topk": source.topk_group}
    return settings | (groups if source.n_group > 1 else {})
