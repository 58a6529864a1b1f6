"""This rank's stage of a Megatron model, changed so that it runs over a tree."""

import functools
import importlib.util
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_utils
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longrein.models.tree_attention import window_of
from longrein.trainer.backends import attention, experts
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.logprobs import token_scores_across
from longrein.trainer.backends.megatron.bridge import refusal
from longrein.trainer.backends.passes import Pass

HAS_ENGINE = importlib.util.find_spec("transformer_engine") is not None
if not HAS_ENGINE:  # Two of Megatron's modules then mistake its placeholders for the real thing.
    moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE, multi_latent_attention.QuantizedTensor = False, ()


class Stage:
    def __init__(self, source: Any, bridge: Any, head: Head, *, fused: bool, recompute: bool) -> None:
        """`source` is the same model in transformers, with no data. It says how positions and scores are scaled."""
        self._config, self._vocabulary, self._head = bridge.config, source.config.vocab_size, head
        self._ranks = parallel_state.get_tensor_model_parallel_group()
        self._frequencies, factor = _rotation(source)
        self.model: Any = GPTModel(
            bridge.config,
            _layers(bridge.config, fused),
            self._vocabulary + -self._vocabulary % self._ranks.size(),
            source.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=source.config.tie_word_embeddings and head == "tokens",
            position_embedding_type="none",
        )
        if self.model.post_process and head == "scalar":
            del self.model.output_layer
            self.model.score = _Whole(bridge.config.hidden_size, 1, bias=False, dtype=bridge.config.params_dtype)
        for layer in self.model.decoder.layers:
            core, number = layer.self_attention.core_attention, layer.layer_number - 1
            core.scale = source.base_model.layers[number].self_attn.scaling * factor**2
            core.window = window_of(source.config, number) or attention.NO_WINDOW
            if bridge.config.multi_latent_attention:
                _adapt_latent(layer.self_attention, bridge.config)
            if hasattr(layer.mlp, "router"):
                experts.steer(layer.mlp.router, number, self._ranks.rank())
            layer.forward = functools.partial(self._layer, layer, layer.forward)
            if recompute:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def hidden(self, one: Pass) -> Tensor:
        """[nodes, 1, width], of which each rank that splits the layers has one run."""
        embedded = self.model.embedding(one.tokens, None) if self.model.pre_process else None
        states: Tensor = self.model.decoder(embedded, one)  # Megatron hands its mask to each layer unread.
        return states

    def scores(self, hidden: Tensor, one: Pass) -> tuple[Tensor, Tensor]:
        if self._ranks.size() > 1:  # A rank's part of the vocabulary gives only part of the gradient.
            hidden = gather_from_sequence_parallel_region(hidden, self._head == "tokens")
        hidden, targets = hidden[one.positions, 0], one.targets
        if self._head == "scalar":
            values = hidden.float() @ self.model.score.weight[0].float()
            return values, torch.zeros_like(values)
        weight = self.model.output_layer.weight
        weight = self.model.shared_embedding_or_output_weight() if weight is None else weight
        first = self._ranks.rank() * len(weight)
        own = weight[: self._vocabulary - first]
        return token_scores_across(self._ranks, hidden, own, targets.tokens - first, targets.temperatures)

    def _layer(self, layer: Any, forward: Any, hidden_states: Tensor, attention_mask: Pass, **inputs: Any) -> Any:
        """A pipeline has several passes under way, so a layer is told of its own each time that it runs."""
        angles = attention_mask.depths[0, :, None].float() * self._frequencies.to(attention_mask.depths.device)
        angles = torch.cat([angles, angles], 1)[:, None, None]
        if self._config.multi_latent_attention:
            layer.self_attention.rotary_pos_emb.angles = angles
        else:
            inputs["rotary_pos_emb"] = angles
        if hasattr(layer.mlp, "router"):
            layer.mlp.router.following = attention_mask.routing
        return forward(hidden_states, attention_mask=attention_mask, **inputs)


def _rotation(source: Any) -> tuple[Tensor, float]:
    """The frequencies, and what YaRN multiplies each rotated query and key by."""
    rotary = type(source.base_model.rotary_emb)(source.config)
    partial = 2 * len(rotary.inv_freq) != getattr(source.base_model.layers[0].self_attn, "head_dim", None)
    if rotary.rope_type in ("dynamic", "longrope") or (partial and rotary.attention_scaling != 1):
        raise refusal(source.config, f"its {rotary.rope_type} rotary scaling has no counterpart there")
    return rotary.inv_freq.float(), rotary.attention_scaling


def _layers(config: Any, fused: bool) -> Any:
    block = get_gpt_decoder_block_spec(config, fused, "RMSNorm")
    for layer in (spec.submodules for spec in block.layer_specs):
        layer.self_attention.submodules.core_attention = _TreeCore
        for parts in () if fused else (layer, layer.self_attention.submodules):
            for name, kind in vars(parts).items():
                if name.endswith("layernorm") and kind not in (None, IdentityOp):
                    setattr(parts, name, _Norm)
    block.layer_norm = block.layer_norm if fused else _Norm
    return block


def _adapt_latent(latent: Any, config: Any) -> None:
    latent.rotary_pos_emb = _GivenAngles()
    # Split among ranks, the keys' shared rotary part would get the gradient of only one rank's heads.
    widths = {"kv": config.kv_lora_rank + config.qk_pos_emb_head_dim, "q": config.q_lora_rank}
    for name, width in widths.items():
        if width is not None:
            whole = _Whole(config.hidden_size, width, bias=False, dtype=config.params_dtype)
            setattr(latent, f"linear_{name}_down_proj", whole)


class _TreeCore(torch.nn.Module):
    scale: float
    window: int

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, one: Pass, **_: Any) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        return one.attention(query, key, value, self.window, self.scale, None, 0.0).permute(2, 0, 1, 3).flatten(2)


class _Norm(torch.nn.RMSNorm):
    """Megatron's wrapper of this refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class _Whole(torch.nn.Linear):
    def forward(self, hidden: Tensor) -> Any:
        return super().forward(hidden), None


class _GivenAngles(torch.nn.Module):
    angles: Tensor

    def get_rotary_seq_len(self, *_: Any) -> int:
        return len(self.angles)

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.angles
