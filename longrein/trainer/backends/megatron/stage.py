"""This rank's stage of a Megatron model, changed so that it runs over a tree."""

import functools
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longrein.models.adapters.base import ExpertRouter
from longrein.models.tree_attention import window_of
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.megatron.bridge import refusal
from longrein.trainer.backends.torch_common import attention
from longrein.trainer.backends.torch_common.logprobs import token_scores_across
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch
from longrein.trainer.backends.torch_common.routing import RoutingReplay


class PipelineStage:
    """Megatron's `GPTModel` for this rank's layers, with tree attention and each node's own position."""

    def __init__(self, hf_model: Any, bridge: Any, head: Head, *, fused: bool, recompute: bool) -> None:
        """Build the stage. `hf_model` needs no data: it says how positions and attention scores are scaled."""
        self._config = bridge.config
        self._vocabulary = hf_model.config.vocab_size
        self._head = head
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._frequencies, rotary_factor = _rotary_settings(hf_model)
        self._replays: dict[int, RoutingReplay] = {}
        vocabulary_padding = -self._vocabulary % self._tensor_group.size()
        self.model: Any = GPTModel(
            bridge.config,
            _block_spec(bridge.config, fused=fused),
            self._vocabulary + vocabulary_padding,
            hf_model.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=hf_model.config.tie_word_embeddings and head == "tokens",
            position_embedding_type="none",
        )
        if self.model.post_process and head == "scalar":
            del self.model.output_layer
            self.model.score = _UnsplitLinear(bridge.config, 1)
        for layer in self.model.decoder.layers:
            number = layer.layer_number - 1
            core = layer.self_attention.core_attention
            core.scale = hf_model.base_model.layers[number].self_attn.scaling * rotary_factor**2
            core.window = window_of(hf_model.config, number) or attention.NO_WINDOW
            if bridge.config.multi_latent_attention:
                _adapt_latent_attention(layer.self_attention, bridge.config)
            if hasattr(layer.mlp, "router"):
                router = ExpertRouter(layer=number, module=layer.mlp.router)
                self._replays[number] = RoutingReplay(router, sequence_rank=self._tensor_group.rank())
            layer.forward = functools.partial(self._run_layer, layer, layer.forward)
            if recompute:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def hidden(self, micro_batch: MicroBatch) -> Tensor:
        """Run the stage's layers. The result is [nodes, 1, width], and each rank that splits them has one run of it."""
        embedded = self.model.embedding(micro_batch.tokens, None) if self.model.pre_process else None
        states: Tensor = self.model.decoder(embedded, micro_batch)  # Megatron hands its mask to each layer unread.
        return states

    def scores(self, hidden: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Turn the last stage's hidden states into the scores and entropies of the targets."""
        if self._tensor_group.size() > 1:
            # A rank's part of the vocabulary gives only part of the gradient.
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=self._head == "tokens")
        hidden = hidden[micro_batch.positions, 0]
        if self._head == "scalar":
            values = hidden.float() @ self.model.score.weight[0].float()
            return values, torch.zeros_like(values)
        weight = self.model.output_layer.weight
        if weight is None:
            weight = self.model.shared_embedding_or_output_weight()
        first_token = self._tensor_group.rank() * len(weight)
        unpadded = weight[: self._vocabulary - first_token]
        tokens = micro_batch.target_tokens - first_token
        return token_scores_across(self._tensor_group, hidden, unpadded, tokens, micro_batch.temperatures)

    def _run_layer(
        self, layer: Any, forward: Any, hidden_states: Tensor, attention_mask: MicroBatch, **inputs: Any
    ) -> Any:
        """Tell a layer of its micro-batch each time that it runs, since a pipeline has several under way."""
        micro_batch = attention_mask
        angles = micro_batch.position_ids[0, :, None].float() * self._frequencies.to(micro_batch.position_ids.device)
        angles = torch.cat([angles, angles], 1)[:, None, None]
        if self._config.multi_latent_attention:
            layer.self_attention.rotary_pos_emb.angles = angles
        else:
            inputs["rotary_pos_emb"] = angles
        replay = self._replays.get(layer.layer_number - 1)
        if replay is not None:
            replay.routing = micro_batch.routing
        return forward(hidden_states, attention_mask=micro_batch, **inputs)


def _rotary_settings(hf_model: Any) -> tuple[Tensor, float]:
    """Return the rotary frequencies, and what YaRN multiplies each rotated query and key by."""
    rotary = type(hf_model.base_model.rotary_emb)(hf_model.config)
    is_partial = 2 * len(rotary.inv_freq) != getattr(hf_model.base_model.layers[0].self_attn, "head_dim", None)
    if rotary.rope_type in ("dynamic", "longrope") or (is_partial and rotary.attention_scaling != 1):
        raise refusal(hf_model.config, f"its {rotary.rope_type} rotary scaling has no counterpart there")
    return rotary.inv_freq.float(), rotary.attention_scaling


def _block_spec(config: Any, *, fused: bool) -> Any:
    block = get_gpt_decoder_block_spec(config, fused, "RMSNorm")
    for spec in block.layer_specs:
        attention_parts = spec.submodules.self_attention.submodules
        attention_parts.core_attention = _TreeCoreAttention
        if not fused:
            _use_plain_norms(spec.submodules)
            _use_plain_norms(attention_parts)
    if not fused:
        block.layer_norm = _PlainNorm
    return block


def _use_plain_norms(submodules: Any) -> None:
    for name, kind in vars(submodules).items():
        if name.endswith("layernorm") and kind not in (None, IdentityOp):
            setattr(submodules, name, _PlainNorm)


def _adapt_latent_attention(latent: Any, config: Any) -> None:
    latent.rotary_pos_emb = _GivenAngles()
    # Split among ranks, the keys' shared rotary part would get the gradient of only one rank's heads.
    latent.linear_kv_down_proj = _UnsplitLinear(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
    if config.q_lora_rank is not None:
        latent.linear_q_down_proj = _UnsplitLinear(config, config.q_lora_rank)


class _TreeCoreAttention(torch.nn.Module):
    """Tree attention on Megatron's tensors, which are [nodes, 1, heads, width]."""

    scale: float
    window: int

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, micro_batch: MicroBatch, **_: Any) -> Tensor:
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        output = micro_batch.attention(query, key, value, window=self.window, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)


class _PlainNorm(torch.nn.RMSNorm):
    """torch's RMSNorm. Megatron's own wrapper of it refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class _UnsplitLinear(torch.nn.Linear):
    """A projection of the hidden states that every rank holds whole. As Megatron's do, it returns a bias too."""

    def __init__(self, config: Any, outputs: int) -> None:
        super().__init__(config.hidden_size, outputs, bias=False, dtype=config.params_dtype)

    def forward(self, hidden: Tensor) -> Any:
        return super().forward(hidden), None


class _GivenAngles(torch.nn.Module):
    """A rotary embedding that returns the angles which were set for the present micro-batch."""

    angles: Tensor

    def get_rotary_seq_len(self, *_: Any) -> int:
        return len(self.angles)

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.angles
