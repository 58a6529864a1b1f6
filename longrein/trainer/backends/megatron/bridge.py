"""What mbridge knows of an architecture: its Megatron config, and its tensors' names and forms on each side."""

import copy
import math
from typing import Any

import torch
from mbridge.core import LLMBridge
from mbridge.core.bridge import _MODEL_REGISTRY
from megatron.core import parallel_state

from longrein.types.errors import LongreinError

_BRIDGES = {
    model_type: bridge
    for model_type, bridge in _MODEL_REGISTRY.items()
    if issubclass(bridge, LLMBridge) and bridge._get_transformer_layer_spec is LLMBridge._get_transformer_layer_spec
}
"""The bridges of the architectures that are made of Megatron's own layers."""


def bridge_for(hf_config: Any, dtype: torch.dtype, *, fused: bool) -> Any:
    """Make the bridge for a transformers config. With `fused`, the layers are to be Transformer Engine's."""
    if hf_config.model_type not in _BRIDGES:
        raise refusal(hf_config, f"mbridge converts only {', '.join(sorted(_BRIDGES))}")
    if hf_config.hidden_act != "silu" or not getattr(hf_config, "rope_interleave", True):
        raise refusal(hf_config, "its activation or its rotary layout is not the usual one")
    plain_bridge = _BRIDGES[hf_config.model_type]
    overrides = _layer_settings(hf_config, fused=fused) | _router_settings(hf_config)

    class TreeBridge(plain_bridge):  # type: ignore[misc, valid-type]
        def _build_base_config(self, **settings: Any) -> Any:
            if settings.pop("max_position_embeddings", None):  # Latent attention, to which the stage gives its angles.
                settings["rope_type"] = "rope"
            return super()._build_base_config(**settings | overrides)

        def _adjust_mapping_for_shared_weights(self) -> None:
            """Do nothing. mbridge would change the names for every model of the kind."""

    config = copy.copy(hf_config)
    config.rope_theta = hf_config.rope_parameters["rope_theta"]  # Where transformers 4 had it.
    bridge = TreeBridge(config, dtype)
    bridge.dtype = None  # So that it converts tensors and does not round them.
    return bridge


def refusal(hf_config: Any, reason: str) -> LongreinError:
    """Make the error for a model that Megatron would train wrongly."""
    return LongreinError(f'Megatron cannot train this {hf_config.model_type}: {reason}. Set trainer.backend = "fsdp".')


def _layer_settings(hf_config: Any, *, fused: bool) -> dict[str, Any]:
    layers = hf_config.num_hidden_layers
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    last_stage_layers = layers - math.ceil(layers / stages) * (stages - 1)
    return {
        "num_layers_in_last_pipeline_stage": last_stage_layers if layers % stages else None,
        "perform_initialization": False,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "mtp_num_layers": None,
        "attention_backend": "auto",
        "calculate_per_token_loss": True,  # With it nothing is averaged, and our loss is a plain sum.
        "disable_bf16_reduced_precision_matmul": False,
        "moe_grouped_gemm": fused,
        "moe_permute_fusion": fused,
        "persist_layer_norm": fused,
        "bias_activation_fusion": fused,
        "bias_dropout_fusion": False,
        "masked_softmax_fusion": False,
        "moe_shared_expert_overlap": False,
    }


def _router_settings(hf_config: Any) -> dict[str, Any]:
    """Return what mbridge leaves out of how transformers and the engines route."""
    if not hasattr(hf_config, "num_experts_per_tok"):
        return {}
    settings = {
        "moe_router_load_balancing_type": "none",
        "moe_aux_loss_coeff": 0,
        "moe_router_bias_update_rate": 0,
        "moe_shared_expert_gate": hasattr(hf_config, "shared_expert_intermediate_size"),
    }
    is_normalized = getattr(hf_config, "norm_topk_prob", True)
    if not hasattr(hf_config, "n_group"):
        return settings | {"moe_router_pre_softmax": not is_normalized}
    if not is_normalized:
        raise refusal(hf_config, "its sigmoid router does not normalize its weights")
    if hf_config.n_group <= 1:
        return settings
    if hf_config.num_experts_per_tok // hf_config.topk_group != 2:
        raise refusal(hf_config, "Megatron would rank its groups of experts otherwise than the engine does")
    return settings | {"moe_router_num_groups": hf_config.n_group, "moe_router_group_topk": hf_config.topk_group}
